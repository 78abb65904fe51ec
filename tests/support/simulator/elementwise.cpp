// Elementwise functions on the simulated device. The source that NVRTC would get is compiled as C++, and its
// threads run last to first, with the argument and the grid that a GPU would get.
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>

#include "backend/nvrtc/invocation.h"
#include "base/shared_library.h"

namespace dlop::impl {
namespace {

// Its functions and conversions are the C library's and the compiler's. A misaligned packet traps.
constexpr const char* kBefore = R"(
#include <math.h>
#define __device__
#define __forceinline__ inline
#define __global__
#define __launch_bounds__(threads)
#define asm(...) convert(#__VA_ARGS__, from, to)
static thread_local struct { unsigned x; } blockIdx, threadIdx;
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
static void convert(const char*, unsigned short from, float& to) { to = __builtin_bit_cast(_Float16, from); }
static void convert(const char* instruction, float from, unsigned short& to) {
  const unsigned bits = __builtin_bit_cast(unsigned, from);
  if (!__builtin_strstr(instruction, "bf16")) to = __builtin_bit_cast(unsigned short, (_Float16)from);
  else to = from != from ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
)";
constexpr const char* kAfter = R"(
extern "C" void run_grid(const void* words, size_t bytes, unsigned blocks) {
  if (bytes != sizeof(Arguments)) __builtin_trap();
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
    for (threadIdx.x = kThreads; threadIdx.x-- > 0;) dlop_elementwise(*(const Arguments*)words);
  }
}
)";
using Grid = void(const void* words, size_t bytes, unsigned blocks);

Grid* build(const std::string& source) {
  std::string folder = std::filesystem::temp_directory_path() / "dlop-kernel-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) fail(DLOP_FAILED, "cannot make a folder for the kernel");
  std::ofstream(folder + "/kernel.cpp") << kBefore << source << kAfter;
  const std::string command = "cd '" + folder +
                              "' && cc -shared -fPIC -fsanitize=alignment -fsanitize-undefined-trap-on-error "
                              "kernel.cpp -lm -o kernel.so";
  // NOLINTNEXTLINE(bugprone-command-processor)
  if (std::system(command.c_str()) != 0) fail(DLOP_FAILED, "cannot compile the kernel in {}", folder);
  Grid* grid = SharedLibrary(folder + "/kernel.so").find<Grid>("run_grid");
  std::filesystem::remove_all(folder);
  return grid;
}

Grid* grid_for(const std::string& source) {
  static std::mutex mutex;
  static std::map<std::string, Grid*> built;
  const std::scoped_lock lock(mutex);
  Grid*& grid = built[source];
  return grid != nullptr ? grid : grid = build(source);
}

class SimulatedElementwise final : public ElementwisePlan {
 public:
  explicit SimulatedElementwise(const DlopElementwise& function) : function_(function) {}

  void run(Launch& launch, const ElementwiseRequest& request) override {
    nvrtc::Invocation call;
    call.describe(function_, request);
    const std::function<void()> task = [call,
                                        grid = grid_for(codegen::cuda_source(function_, call.variant))] {
      grid(call.words.data(), call.words.size() * sizeof(int64_t), call.blocks);
    };
    using Queue = void(void*, const std::function<void()>*);
    SharedLibrary("backend_ext_dev.so").find<Queue>("simulated_launch")(launch.stream(), &task);
  }

 private:
  const DlopElementwise function_;
};

std::unique_ptr<ElementwisePlan> plan(const DlopElementwise& function) {
  return std::make_unique<SimulatedElementwise>(function);
}

}  // namespace
}  // namespace dlop::impl

dlop::impl::ElementwisePlanner dlop_elementwise_planner() { return dlop::impl::plan; }
