// Encodes one page of one head in each threadgroup, as turboquant.pages.encode does.
//   rows     (heads, pages * PAGE_TOKENS, DIM)
//   balances (heads, KEY_PLANES, DIM)
//   metric   (heads, DIM, DIM)
//   sizes    the index of the first page
//   words    (heads, pages, words), the output
// SIDE is KEYS or VALUES.

// The nearest level, by a binary search of the edges between levels.
template <int PLANE> inline uint nearest_code(float x) {
  uint code = 0;
  UNROLLED for (int bit = bits_of<PLANE>() - 1; bit >= 0; bit--) {
    const uint above = code | (1u << bit);
    if (x > (level_of<PLANE>(above - 1u) + level_of<PLANE>(above)) * 0.5f) code = above;
  }
  return code;
}

// Rounds a stretched vector as turboquant.shaping.round_in_turn does. `wanted` is the vector, and
// `met` becomes its rounding, as the metric sees them. Only KEYS has a metric.
template <int PLANE>
inline void round_vector(
    thread uint (&codes)[PER_LANE],
    thread float (&met)[PER_LANE],
    const thread float (&wanted)[PER_LANE],
    float stretch,
    const device float* metric,
    int lane) {
  float levels[PER_LANE];
  UNROLLED for (int i = 0; i < PER_LANE; i++) {
    const bool alone = PLANE != KEYS && lane + i * SIMD_WIDTH < DIM;
    codes[i] = alone ? nearest_code<PLANE>(wanted[i] * stretch) : 0u;
    met[i] = levels[i] = alone ? level_of<PLANE>(codes[i]) : 0.0f;
  }
  if (PLANE != KEYS) return;
  UNROLLED for (int i = 0; i < PER_LANE; i++) {
    _Pragma("unroll 1") for (int owner = 0; owner < min(SIMD_WIDTH, DIM - i * SIMD_WIDTH); owner++) {
      float weights[PER_LANE];
      load_vector(weights, metric, size_t((owner + i * SIMD_WIDTH) * DIM), lane);
      const float earlier = dot_vectors(weights, levels);
      if (lane == owner) {
        codes[i] = nearest_code<PLANE>((wanted[i] * stretch - earlier) / weights[i]);
        levels[i] = level_of<PLANE>(codes[i]);
        met[i] = earlier + levels[i] * weights[i];
      }
    }
  }
}

// x = metric * x
inline void weigh(thread float (&x)[PER_LANE], const device float* metric, int lane) {
  float plain[PER_LANE], weights[PER_LANE];
  UNROLLED for (int i = 0; i < PER_LANE; i++) plain[i] = x[i];
  UNROLLED for (int i = 0; i < PER_LANE; i++) {
    _Pragma("unroll 1") for (int owner = 0; owner < min(SIMD_WIDTH, DIM - i * SIMD_WIDTH); owner++) {
      load_vector(weights, metric, size_t((owner + i * SIMD_WIDTH) * DIM), lane);
      const float sum = dot_vectors(weights, plain);
      if (lane == owner) x[i] = sum;
    }
  }
}

// Returns the scale's float16 bits, and leaves in `x` what the codes lose.
template <int PLANE>
inline uint quantize(
    thread float (&x)[PER_LANE],
    thread uint (&codes)[PER_LANE],
    const device float* balances,
    const device float* metrics,
    int head,
    int lane) {
  const device float* metric = metrics + head * DIM * DIM;
  rebalance<PLANE>(x, balances, head, false, lane);
  rotate_vector<PLANE>(x, lane);
  float spread = sqrt(dot_vectors(x, x) / float(DIM));
  if (is_uniform<PLANE>()) {
    float peak = 0.0f;
    UNROLLED for (int i = 0; i < PER_LANE; i++) peak = max(peak, fabs(x[i]));
    spread = simd_max(peak) / (127.0f * UNIFORM_STEP);
  }
  float wanted[PER_LANE], best_fit = 0.0f, best_overlap = 0.0f;
  UNROLLED for (int i = 0; i < PER_LANE; i++) wanted[i] = x[i] / max(spread, TINY);
  if (PLANE == KEYS) weigh(wanted, metric, lane);
  constexpr int ATTEMPTS = bits_of<PLANE>() >= 3 && bits_of<PLANE>() <= 5 ? 3 : 1;
  _Pragma("unroll 1") for (int attempt = 0; attempt < ATTEMPTS; attempt++) {  // as Plane.stretches
    const float stretch = attempt == 0 ? 1.0f : attempt == 1 ? 1.0f - STRETCH : 1.0f + STRETCH;
    uint tried[PER_LANE];
    float met[PER_LANE];
    round_vector<PLANE>(tried, met, wanted, stretch, metric, lane);
    const float overlap = dot_vectors(wanted, met);
    const float fit = overlap * overlap / max(dot_vectors(met, met), TINY);
    if (attempt == 0 || fit > best_fit) {
      UNROLLED for (int i = 0; i < PER_LANE; i++) codes[i] = tried[i];
      best_fit = fit, best_overlap = overlap;
    }
  }
  const uint scale = to_half_bits(dot_vectors(wanted, wanted) / max(best_overlap, TINY) * spread);
  if (PLANE == KEYS && KEY_PLANES > 1) {
    UNROLLED for (int i = 0; i < PER_LANE; i++) {
      if (lane + i * SIMD_WIDTH < DIM) x[i] -= level_of<PLANE>(codes[i]) * from_half_bits(scale);
    }
    unrotate_vector<PLANE>(x, lane);
    rebalance<PLANE>(x, balances, head, true, lane);
  }
  return scale;
}

// Packs the codes (BATCH, PADDED_DIM) of some tokens into one plane of `page`.
constant constexpr int BATCH = RUN;

template <int PLANE, class Rows>
inline void pack_batch(
    device uint* page, int batch, const threadgroup uchar* codes, Rows rows, int index) {
  constexpr int BITS = bits_of<PLANE>(), PER_WORD = 32 / slot_of<PLANE>();
  for (int job = index; job < (PLANE == VALUES ? DIM : PADDED_DIM); job += THREADS) {
    // Keys: a run of channels of one token. Values: one channel of all the batch's tokens.
    const int run = PLANE == VALUES ? batch : job / BATCH;
    const int lane = PLANE == VALUES ? job : batch * BATCH + job % BATCH;
    uint stored[BITS];
    UNROLLED for (int word = 0; word < slot_of<PLANE>(); word++) {
      uint full = 0;
      UNROLLED for (int i = 0; i < PER_WORD; i++) {
        const int token = PLANE == VALUES ? word * PER_WORD + i : job % BATCH;
        const int channel = PLANE == VALUES ? job : run * RUN + word * PER_WORD + i;
        uint code = 0;
        if (!is_float<PLANE>()) code = uint(codes[token * PADDED_DIM + channel]);
        else if (channel < DIM) code = to_half_bits(float(rows[token * DIM + channel]));
        full |= code << shift_of<PLANE>(i);
      }
      UNROLLED for (int bit = 0; bit < BITS; bit++) {
        if (word == bit) stored[bit] = full;
        if (word >= BITS) stored[bit] |= ((full >> bit) & slot_ones<PLANE>()) << word;
      }
    }
    UNROLLED for (int word = 0; word < BITS; word++) {
      page[start_of<PLANE>() + (run * BITS + word) * lanes_of<PLANE>() + lane] = stored[word];
    }
  }
}

// BODY
threadgroup float mean[PADDED_DIM];
threadgroup uchar codes[BATCH * PADDED_DIM];
threadgroup uint scales[BATCH];

constexpr int PLANES = SIDE == KEYS ? KEY_PLANES : 1;
constexpr bool CENTRED = SIDE == KEYS && !is_float<KEYS>();
const int index = int(thread_index_in_threadgroup);
const int lane = index % SIMD_WIDTH;
const int head = int(threadgroup_position_in_grid.y);
const int page_index = int(threadgroup_position_in_grid.x);
const size_t slot = size_t(head) * size_t(threadgroups_per_grid.x) + size_t(page_index);
const auto page_rows = rows + slot * size_t(PAGE_TOKENS * DIM);
device uint* page = words + slot * size_t(SIDE == KEYS ? KEY_WORDS : VALUE_WORDS);

if (CENTRED) {
  const int first = sizes[0] + page_index == 0 ? LEADING_TOKENS : 0;
  for (int pair = index; pair < DIM / 2; pair += THREADS) {
    uint both = 0;
    UNROLLED for (int i = 0; i < 2; i++) {
      float total = 0.0f;
      for (int t = first; t < PAGE_TOKENS; t++) total += float(page_rows[t * DIM + 2 * pair + i]);
      const uint bits = to_half_bits(total / float(PAGE_TOKENS - first));
      mean[2 * pair + i] = from_half_bits(bits);
      both |= bits << (16 * i);
    }
    page[KEY_MEAN + pair] = both;
  }
}

for (int pass = 0; pass < PLANES * PAGE_TOKENS / BATCH; pass++) {
  const int batch = pass / PLANES;
  const bool residuals = pass % PLANES == 1;
  const auto batch_rows = page_rows + batch * BATCH * DIM;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (int t = index / SIMD_WIDTH; t < BATCH && !is_float<SIDE>(); t += THREADS / SIMD_WIDTH) {
    float x[PER_LANE];
    load_vector(x, batch_rows, size_t(t * DIM), lane);
    UNROLLED for (int i = 0; i < PER_LANE; i++) {
      const int channel = lane + i * SIMD_WIDTH;
      if (CENTRED && channel < DIM) x[i] -= mean[channel];
    }
    uint found[PER_LANE];
    uint scale = quantize<SIDE>(x, found, balances, metric, head, lane);
    if (residuals) scale = quantize<RESIDUALS>(x, found, balances, metric, head, lane);
    UNROLLED for (int i = 0; i < PER_LANE; i++) {
      codes[t * PADDED_DIM + lane + i * SIMD_WIDTH] = uchar(found[i]);
    }
    if (lane == 0) scales[t] = scale;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (residuals) pack_batch<RESIDUALS>(page, batch, codes, batch_rows, index);
  else pack_batch<SIDE>(page, batch, codes, batch_rows, index);
  if (index < BATCH / 2 && !is_float<SIDE>()) {
    const int start = residuals ? scales_of<RESIDUALS>() : scales_of<SIDE>();
    page[start + batch * BATCH / 2 + index] = scales[2 * index] | (scales[2 * index + 1] << 16);
  }
}
