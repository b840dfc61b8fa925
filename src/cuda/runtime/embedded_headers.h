// The text of kernels/ and src/layout/, built into the library so that it needs no files to run.
#pragma once

#include <vector>

namespace needlefish::cuda {

struct EmbeddedHeader {
  const char* name;  // As a kernel includes it: "kernels/..." or "layout/...".
  const char* text;
};

const std::vector<EmbeddedHeader>& embedded_headers();

}  // namespace needlefish::cuda
