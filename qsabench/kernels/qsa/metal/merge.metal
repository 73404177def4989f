// Joins the splits of attend.metal, with one thread for each element of the output. A split's moments are
// its highest logit, in units of ln 2, and the sum of its weights against that.

// ---- kernel body ----
const int channel = static_cast<int>(thread_position_in_grid.x);
const size_t head = thread_position_in_grid.y;
const int splits = parts_shape[2];
const int width = parts_shape[3];
const size_t first = head * splits;

float peak = moments[2 * first];
for (int s = 1; s < splits; ++s) {
  const float other = moments[2 * (first + s)];
  peak = metal::max(peak, other);
}
float mass = 0.0f;
float total = 0.0f;
for (int s = 0; s < splits; ++s) {
  const float weight = moments[2 * (first + s) + 1] * qsabench::weight_of(moments[2 * (first + s)], peak);
  mass += weight;
  total += weight * parts[(first + s) * width + channel];
}
y[head * width + channel] = static_cast<T>(mass == 0.0f ? 0.0f : total / mass);
