// What the back end of each family of devices can do, beyond what all of them must.
#pragma once

#include "needlefish/context.h"

namespace needlefish {

// Every back end multiplies float16 and bfloat16 x by every quantised scheme. A call that needs a
// capability which its back end lacks is refused.
struct Capabilities {
  bool float32_x = false;
  bool float_weights = false;  // The scheme w16a16.
  bool int8_y = false;         // LinearCall::output_scale.
  // Whether the kernels read packed bytes from the host's own memory.
  bool uses_host_memory = false;
  // Whether the kernels read grouped scales of x fastest with an ActivationView::scale_pitch.
  bool prefers_transposed_scales = false;
};

// Throws std::invalid_argument if this build has no back end for the family.
const Capabilities& capabilities_of(DeviceFamily family);

}  // namespace needlefish
