#include "needlefish/linear.h"

#include "api/backend.h"
#include "api/checks.h"

namespace needlefish {

void linear(const LinearCall& call, const Context& context) {
  check_linear(call, context);
  if (call.x.rows > 0) backend_of(context.family).linear(call, context);
}

}  // namespace needlefish
