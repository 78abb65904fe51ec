// A few words to or from one of XLA's buffers, on the CPU or on CUDA.
#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <cstdint>

namespace dlop::bridge::xla {

// On CUDA it waits for the stream.
void read_buffer(DLDevice device, void* stream, const void* from, void* to, size_t bytes);
void write_word(DLDevice device, void* stream, uint32_t word, void* to);

}  // namespace dlop::bridge::xla
