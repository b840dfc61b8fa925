// Makes y from the sums of a product that split K among workgroups. Each thread takes a quad, and
// adds its parts in a fixed order.
#version 450
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"
#include "epilogue.glsl"

layout(binding = kInputBinding, std430) restrict readonly buffer Sums { vec4 part_sums[]; };

void main() {
  const uint row = gl_WorkGroupID.y;
  const uint channel = 4 * gl_GlobalInvocationID.x;
  if (channel >= p.n) return;
  vec4 total = vec4(0);
  for (uint part = 0; part < p.parts; ++part) total += part_sums[place_of_sums(part, row, channel)];
  finish_quad(row, channel, total);
}
