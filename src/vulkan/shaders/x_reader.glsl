// Reads x, whose rows are whole runs. prepare.comp makes them so if they are not.

layout(binding = kInputBinding, std430) restrict readonly buffer X { uvec4 x_vectors[]; };

// Sixteen bytes of a run. A tile may reach past the last row or run, and gets that one again.
uvec4 fetch_x(uint row, uint run, uint vector) {
  const uint run_vectors = kRunInputs / 4 >> packing_of(kXType);
  return x_vectors[(min(row, p.rows - 1) * p.runs + min(run, p.runs - 1)) * run_vectors + vector];
}
