#include "cpu/isa/rows.h"

namespace needlefish::cpu {
namespace {

struct Local;

}  // namespace

constexpr RowKernels kAvx512Rows = RowKernelsOf<Local>::table();

}  // namespace needlefish::cpu
