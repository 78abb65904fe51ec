#pragma once

#include "backend/backend.h"

namespace dlop::impl::cpu {

// How a forward convolution is cut into pieces of one size. A piece has a slice of the filters, and either
// some whole images or a band of lines of one. A line is one step along the outermost spatial axis.
struct Pieces {
  // The cut that should take least time on so many threads.
  static Pieces choose(const DlopConv& conv, int threads);

  int64_t count() const { return stacks * bands * slices; }

  int64_t images;  // these four are a piece's
  int64_t filters;
  int64_t lines;
  int64_t input_lines;  // a band's include its padding
  int64_t stacks;       // of images
  int64_t bands;
  int64_t slices;
};

}  // namespace dlop::impl::cpu
