// Minimises a sum of squares, by Levenberg and Marquardt's method.
#pragma once

#include <functional>
#include <vector>

namespace needlefish::tuning {

using Vector = std::vector<double>;

// `residuals` gives as many for any parameters, and is called from several threads at once. The
// parameters should all be of about the size 1.
Vector least_squares(const std::function<Vector(const Vector&)>& residuals, Vector parameters,
                     int most_steps);

}  // namespace needlefish::tuning
