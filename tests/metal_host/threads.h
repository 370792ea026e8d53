// What a kernel needs from the scheduler in threads.cpp. A `site` is a place in the source.
#pragma once

namespace threads {

constexpr unsigned SIMD_WIDTH = 32;
constexpr unsigned SLOT_BYTES = 16;  // room for one lane's value in a SIMD operation

struct Position {
  unsigned grid[3];          // threads in the grid
  unsigned groups[3];        // threadgroups in the grid
  unsigned nominal_size[3];  // of a threadgroup that is not at the grid's edge
  unsigned group[3];
  unsigned size[3];
  unsigned in_group[3];
  unsigned index;
};
Position position();

// Combines the slots of the `active` lanes into slot 0.
using Fold = void(char* slots, unsigned active);

// Waits for the SIMD group, and returns every lane's value. An absent lane's is all ones.
const char* exchange(const void* value, unsigned bytes, int site, Fold* fold);
void barrier(int site);
void declare(void* threadgroup_variable, unsigned long bytes);
void* buffer(int index);

}  // namespace threads
