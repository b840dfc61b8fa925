// Marks a part of a micro-kernel that must be inlined for the kernel to be fast. Under
// AddressSanitizer that would only make the kernels take several times as long to compile.
#pragma once

#ifdef __SANITIZE_ADDRESS__
#define NEEDLEFISH_KERNEL_INLINE inline
#else
#define NEEDLEFISH_KERNEL_INLINE [[gnu::always_inline]] inline
#endif
