// Joins the partial results of an attention kernel. The time goes in waiting for memory, so `sharers` lanes
// divide the parts of four columns among them, and every load starts before any is used.

constexpr int WIDTH = 256;

// attention.cuh describes a part. `sharers` is a power of two, and at least `splits` / OWN.
extern "C" __global__ void KERNEL_NAME(const float4* parts, uint2* out, int splits, int sharers) {
  const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, quad = thread >> (__ffs(sharers) - 1);
  const u32 sharer = thread & (sharers - 1), first = quad / (WIDTH / 4) * splits;
  float4 values[OWN];
  float2 known[OWN];
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const u32 part = i * sharers + sharer;
    const float4* own = parts + u64{first + part} * (PART_FLOATS / 4);
    values[i] = part < splits ? own[quad % (WIDTH / 4)] : float4{};
    const float2* statistics = reinterpret_cast<const float2*>(own + WIDTH / 4);
    known[i] = part < splits ? *statistics : float2{minus_infinity(), 0};
  }

  float peak = minus_infinity(), sums[5] = {};
#pragma unroll
  for (const float2 part : known) peak = fmaxf(peak, part.x);
#pragma unroll 1
  for (int distance = 1; distance < sharers; distance *= 2) {
    peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, distance));
  }
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const float weight = power_of_two(known[i].x - peak);
    const float terms[] = {values[i].x, values[i].y, values[i].z, values[i].w, known[i].y};
#pragma unroll
    for (int j = 0; j < 5; ++j) sums[j] += weight * terms[j];
  }
#pragma unroll 1
  for (int distance = 1; distance < sharers; distance *= 2) {
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
  }
  const float factor = 1.0f / sums[4];
  const auto pair = [&](int i) { return round_pair(sums[i] * factor, sums[i + 1] * factor); };
  if (sharer == 0) out[quad] = {pair(0), pair(2)};
}
