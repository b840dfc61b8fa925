#include "cpu/isa/rows.h"

namespace needlefish::cpu {
namespace {

struct Local;

}  // namespace

constexpr RowKernels kPortableRows = RowKernelsOf<Local>::table();

}  // namespace needlefish::cpu
