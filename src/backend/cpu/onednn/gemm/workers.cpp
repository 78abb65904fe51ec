#include "backend/cpu/onednn/gemm/workers.h"

#include <pthread.h>
#include <sys/mman.h>

namespace dlop::impl::cpu {
namespace {

// Not a thread_local, which would be destroyed before other destructors that may still run an op.
const pthread_key_t kBlock = [] {
  pthread_key_t key{};
  pthread_key_create(&key, [](void* memory) { munmap(memory, kThreadMemoryBytes); });
  return key;
}();

}  // namespace

char* thread_memory() noexcept {
  void* memory = pthread_getspecific(kBlock);
  if (memory == nullptr) {
    memory = mmap(nullptr, kThreadMemoryBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return nullptr;
    pthread_setspecific(kBlock, memory);
  }
  return static_cast<char*>(memory);
}

}  // namespace dlop::impl::cpu
