// TurboFlash, second launch: an online softmax straight on packed pages.
// A threadgroup takes one split of one head's pages, for a tile of ROWS query rows, so a code is
// dequantized once for all of them. It goes a chunk at a time: each SIMD group scores one page, and
// then all the threads share out the chunk's values by channel.
//   key_pages, value_pages  (heads, capacity, words)
//   prepared  (query heads * length, ROW_SIZE)
//   sizes     see flash.py
//   factors   the softmax scale, Sparse V's budget
//   partials  (query heads * length, splits, PARTIAL_SIZE), the output

constant constexpr int CHUNK = THREADS / SIMD_WIDTH;          // pages
// Lanes of a plane that a thread takes. Its scores and value sums are 2 * WIDTH * ROWS <= 32.
constant constexpr int WIDTH = ROWS <= 4 ? 4 : 2;
constant constexpr int QUADS = (ROWS + 3) / 4;                // float4s that hold a float a row
constant constexpr int KEY_SLICES = SIMD_WIDTH * WIDTH / PAGE_TOKENS;  // threads that share a token
constant constexpr int VALUE_THREADS = DIM / WIDTH;           // that cover the channels once
constant constexpr int VALUE_TEAMS = THREADS / VALUE_THREADS;
constant constexpr int RUNS_IN_PAGE = PAGE_TOKENS / RUN;

// Rubbish above a code in its nibble is harmless, since a short table is repeated.
template <int PLANE> constexpr int table_size() {
  return is_float<PLANE>() || is_uniform<PLANE>() ? 1 : 1 << (bits_of<PLANE>() < 4 ? 4 : bits_of<PLANE>());
}

template <int PLANE> inline void fill_table(threadgroup float* table, int index) {
  for (int code = index; code < table_size<PLANE>(); code += THREADS) {
    table[code] = level_of<PLANE>(uint(code % (1 << bits_of<PLANE>())));
  }
}

// The level of code `i` of a full word.
template <int PLANE> inline float look_up(const threadgroup float* table, uint word, int i) {
  constexpr uint CODES = 1u << bits_of<PLANE>();
  const uint slot = word >> shift_of<PLANE>(i);
  if (table_size<PLANE>() == 1) return level_of<PLANE>(slot & (CODES - 1u));
  if (BY_MAGNITUDE != 0 && bits_of<PLANE>() <= 4) {
    // A codebook is symmetric, so its upper half will do: four magnitudes at 3 bits.
    const bool positive = (slot & (CODES / 2u)) != 0u;
    const float magnitude = level_of<PLANE>((positive ? slot : ~slot) & (CODES - 1u));
    return positive ? magnitude : -magnitude;
  }
  return table[slot & uint(table_size<PLANE>() - 1)];
}

inline void load_words(thread uint (&words)[WIDTH], const device uint* at) {
  if (WIDTH == 4) {
    const uint4 four = *(const device uint4*)at;
    words[0] = four.x, words[1] = four.y, words[WIDTH - 2] = four.z, words[WIDTH - 1] = four.w;
  } else {
    const uint2 two = *(const device uint2*)at;
    words[0] = two.x, words[1] = two.y;
  }
}

// sums[lane][row] += the 32 levels of a run of each lane, times `operands` (32, QUADS).
template <int PLANE>
inline void multiply_run(
    thread float (&sums)[WIDTH][ROWS],
    const device uint* page,
    int run,
    int first_lane,
    const threadgroup float* table,
    const threadgroup float4* operands) {
  constexpr int BITS = bits_of<PLANE>(), PER_WORD = 32 / slot_of<PLANE>();
  const device uint* at = page + start_of<PLANE>() + run * BITS * lanes_of<PLANE>() + first_lane;
  uint words[slot_of<PLANE>()][WIDTH];
  UNROLLED for (int word = 0; word < slot_of<PLANE>(); word++) {
    if (word < BITS) load_words(words[word], at + word * lanes_of<PLANE>());
    UNROLLED for (int w = 0; w < WIDTH && word >= BITS; w++) {
      words[word][w] = 0u;
      UNROLLED for (int bit = 0; bit < BITS; bit++) {
        words[word][w] |= (words[bit][w] >> (word - bit)) & (slot_ones<PLANE>() << bit);
      }
    }
    UNROLLED for (int i = 0; i < PER_WORD; i++) {
      float x[4 * QUADS];
      UNROLLED for (int q = 0; q < QUADS; q++) {
        const float4 quad = operands[(word * PER_WORD + i) * QUADS + q];
        x[4 * q] = quad.x, x[4 * q + 1] = quad.y, x[4 * q + 2] = quad.z, x[4 * q + 3] = quad.w;
      }
      UNROLLED for (int w = 0; w < WIDTH; w++) {
        const float level = look_up<PLANE>(table, words[word][w], i);
        UNROLLED for (int r = 0; r < ROWS; r++) sums[w][r] = fma(level, x[r], sums[w][r]);
      }
    }
  }
}

// The first of the two tokens of a page whose scores a lane ends up with.
inline int first_token(int lane) {
  return lane % (SIMD_WIDTH / KEY_SLICES) * WIDTH + lane / (SIMD_WIDTH / KEY_SLICES) * 2;
}

// The whole SIMD group must call it.
template <int PLANE>
inline void add_scores(
    thread float (&scores)[2][ROWS],
    const device uint* page,
    int lane,
    const threadgroup float* table,
    const threadgroup float4* rotated) {
  const int slice = lane / (SIMD_WIDTH / KEY_SLICES), token = first_token(lane);
  const float scales[2] = {scale_of<PLANE>(page, token), scale_of<PLANE>(page, token + 1)};
  float sums[WIDTH][ROWS];
  UNROLLED for (int w = 0; w < WIDTH; w++) {
    UNROLLED for (int r = 0; r < ROWS; r++) sums[w][r] = 0.0f;
  }
  _Pragma("unroll 1") for (int run = slice; run < KEY_RUNS; run += KEY_SLICES) {
    multiply_run<PLANE>(sums, page, run, token - 2 * slice, table, rotated + run * RUN * QUADS);
  }
  UNROLLED for (int t = 0; t < 2; t++) {
    UNROLLED for (int r = 0; r < ROWS; r++) {
      const float low = sums[t][r], high = sums[WIDTH - 2 + t][r];
      float sum = slice == 0 ? low : high;
      if (KEY_SLICES > 1) sum += simd_shuffle_xor(slice == 0 ? high : low, ushort(SIMD_WIDTH / 2));
      scores[t][r] += sum * scales[t];
    }
  }
}

inline void store_rows(threadgroup float4* at, const thread float (&x)[4 * QUADS]) {
  UNROLLED for (int q = 0; q < QUADS; q++) {
    float4 quad;
    quad.x = x[4 * q], quad.y = x[4 * q + 1], quad.z = x[4 * q + 2], quad.w = x[4 * q + 3];
    at[q] = quad;
  }
}

// BODY
threadgroup float4 rotated[KEY_PLANES * PADDED_DIM * QUADS];
threadgroup float4 weights[THREADS * WIDTH * QUADS];  // of a chunk; at the end, the teams' sums
threadgroup float key_table[table_size<KEYS>()];
threadgroup float residual_table[table_size<RESIDUALS>()];
threadgroup float value_table[table_size<VALUES>()];
threadgroup float page_tops[CHUNK][ROWS];
threadgroup float page_totals[CHUNK][ROWS];
threadgroup int page_needed[CHUNK];

const int start = sizes[0], length = sizes[1], tail_page = sizes[2], capacity = sizes[3];
const int pages = pages_for(start + length - 1, tail_page), split_pages = sizes[5];
const int index = int(thread_index_in_threadgroup);
const int lane = index % SIMD_WIDTH, simd_group = index / SIMD_WIDTH;
const int split = int(threadgroup_position_in_grid.y), head = int(threadgroup_position_in_grid.z);
const int first_row = head * GROUP * length + int(threadgroup_position_in_grid.x) * ROWS;
const int last_row = min(first_row + ROWS, (head + 1) * GROUP * length) - 1;  // repeated to fill
const int end_page = min((split + 1) * split_pages, pages);
const size_t head_start = size_t(head) * size_t(capacity);
const int team = index / VALUE_THREADS, first_channel = index % VALUE_THREADS * WIDTH;

fill_table<KEYS>(key_table, index);
fill_table<RESIDUALS>(residual_table, index);
fill_table<VALUES>(value_table, index);
for (int channel = index; channel < KEY_PLANES * PADDED_DIM; channel += THREADS) {
  float x[4 * QUADS];
  UNROLLED for (int r = 0; r < 4 * QUADS; r++) {
    x[r] = prepared[min(first_row + r, last_row) * ROW_SIZE + ROW_ROTATED + channel];
  }
  store_rows(rotated + channel * QUADS, x);
}
float top[ROWS], total[ROWS], sums[WIDTH][ROWS];
UNROLLED for (int r = 0; r < ROWS; r++) {
  top[r] = prepared[min(first_row + r, last_row) * ROW_SIZE + ROW_TOP];
  total[r] = 0.0f;
  UNROLLED for (int w = 0; w < WIDTH; w++) sums[w][r] = 0.0f;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (int chunk = split * split_pages; chunk < end_page; chunk += CHUNK) {
  const int page_index = chunk + simd_group, token = first_token(lane);
  float scores[2][ROWS];
  UNROLLED for (int r = 0; r < ROWS; r++) scores[0][r] = scores[1][r] = 0.0f;
  if (page_index < end_page) {
    const device uint* page = key_pages + (head_start + size_t(page_index)) * size_t(KEY_WORDS);
    if (!is_float<KEYS>()) {
      float mean[PER_LANE], query[PER_LANE];
      UNROLLED for (int i = 0; i < PER_LANE; i++) {
        const int channel = lane + i * SIMD_WIDTH;
        mean[i] = channel < DIM ? half_at(page + KEY_MEAN, channel) : 0.0f;
      }
      UNROLLED for (int r = 0; r < ROWS; r++) {
        load_vector(query, prepared, size_t(min(first_row + r, last_row) * ROW_SIZE), lane);
        scores[0][r] = scores[1][r] = dot_vectors(query, mean);
      }
    }
    add_scores<KEYS>(scores, page, lane, key_table, rotated);
    if (KEY_PLANES > 1) {
      add_scores<RESIDUALS>(scores, page, lane, residual_table, rotated + PADDED_DIM * QUADS);
    }
  }
  UNROLLED for (int r = 0; r < ROWS; r++) {
    // Only the last page can be one that the earlier rows of a step still read exact.
    bool hidden = page_index >= end_page || (page_index == 0 && token < LEADING_TOKENS);
    if (page_index == pages - 1) {
      hidden |= pages_for(start + min(first_row + r, last_row) % length, tail_page) < pages;
    }
    if (hidden) scores[0][r] = scores[1][r] = MASKED;
    const float page_top = simd_max(max(scores[0][r], scores[1][r]));
    if (lane == 0) page_tops[simd_group][r] = page_top;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // Sparse V. `bound` is under the whole denominator, and each page gets an equal share of the
  // budget, so all that is skipped weighs less than the budget at any length.
  float x[2][4 * QUADS], share = 0.0f;
  UNROLLED for (int r = 0; r < 4 * QUADS; r++) x[0][r] = x[1][r] = 0.0f;
  UNROLLED for (int r = 0; r < ROWS; r++) {
    float new_top = top[r];
    UNROLLED for (int p = 0; p < CHUNK; p++) new_top = max(new_top, page_tops[p][r]);
    const float fade = fast::exp2(top[r] - new_top);
    top[r] = new_top;
    UNROLLED for (int w = 0; w < WIDTH; w++) sums[w][r] *= fade;
    UNROLLED for (int t = 0; t < 2; t++) x[t][r] = fast::exp2(scores[t][r] - new_top);
    total[r] = total[r] * fade + x[0][r] + x[1][r];
    const device float* exact = prepared + min(first_row + r, last_row) * ROW_SIZE;
    const float bound = max(exact[ROW_TOTAL] * fast::exp2(exact[ROW_TOP] - new_top), 1.0f);
    share = max(share, fast::divide(x[0][r] + x[1][r], bound));
  }
  const bool needed = simd_sum(share) * float(pages) > factors[1];
  if (lane == 0) page_needed[simd_group] = needed ? 1 : 0;
  if (needed) {
    const device uint* page = value_pages + (head_start + size_t(page_index)) * size_t(VALUE_WORDS);
    UNROLLED for (int t = 0; t < 2; t++) {
      const float scale = scale_of<VALUES>(page, token + t);
      UNROLLED for (int r = 0; r < ROWS; r++) x[t][r] *= scale;
      store_rows(weights + (simd_group * PAGE_TOKENS + token + t) * QUADS, x[t]);
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  _Pragma("unroll 1")
  for (int run = team; run < CHUNK * RUNS_IN_PAGE && team < VALUE_TEAMS; run += VALUE_TEAMS) {
    if (page_needed[run / RUNS_IN_PAGE] == 0) continue;
    const size_t slot = head_start + size_t(chunk + run / RUNS_IN_PAGE);
    multiply_run<VALUES>(
        sums,
        value_pages + slot * size_t(VALUE_WORDS),
        run % RUNS_IN_PAGE,
        first_channel,
        value_table,
        weights + run * RUN * QUADS);
  }
}

threadgroup_barrier(mem_flags::mem_threadgroup);
UNROLLED for (int w = 0; w < WIDTH; w++) {
  float x[4 * QUADS];
  UNROLLED for (int r = 0; r < 4 * QUADS; r++) x[r] = r < ROWS ? sums[w][r % ROWS] : 0.0f;
  store_rows(weights + (index * WIDTH + w) * QUADS, x);
}
UNROLLED for (int r = 0; r < ROWS; r++) {
  const float page_total = simd_sum(total[r]);
  if (lane == 0) page_totals[simd_group][r] = page_total;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

const threadgroup float* team_sums = (const threadgroup float*)weights;
UNROLLED for (int r = 0; r < ROWS; r++) {
  if (first_row + r > last_row) break;
  const size_t slot = size_t(first_row + r) * size_t(threadgroups_per_grid.y) + size_t(split);
  device float* out = partials + slot * size_t(PARTIAL_SIZE);
  for (int channel = index; channel < DIM; channel += THREADS) {
    float sum = 0.0f;
    UNROLLED for (int t = 0; t < VALUE_TEAMS; t++) sum += team_sums[(t * DIM + channel) * 4 * QUADS + r];
    out[channel] = sum;
  }
  if (index == 0) {
    float sum = 0.0f;
    UNROLLED for (int p = 0; p < CHUNK; p++) sum += page_totals[p][r];
    out[DIM] = top[r];
    out[DIM + 1] = sum;
  }
}
