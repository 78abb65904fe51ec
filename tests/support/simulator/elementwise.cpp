// Generated ops on the simulated device. The source that NVRTC would get is compiled as C++, and its
// threads run last to first, with the argument and the grid that a GPU would get.
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>

#include "backend/nvrtc/invocation.h"
#include "backend/nvrtc/row_invocation.h"
#include "base/shared_library.h"
#include "stand_ins/cuda/coroutines.h"

namespace dlop::impl {
namespace {

// Its functions and conversions are the C library's and the compiler's. A misaligned packet traps, as does
// a warp's mask that is not that of the thread's group.
constexpr const char* kBefore = R"(
#include <math.h>
#define __device__
#define __forceinline__ inline
#define __global__
#define __launch_bounds__(threads)
#define asm(...) convert(#__VA_ARGS__, from, to)
#define __shared__ static
struct Position { unsigned x; };
static thread_local const struct Thread {
  const Position *block, *thread;
  void (*wait)();
  double (*exchange)(double, unsigned);
}* now;
#define blockIdx (*now->block)
#define threadIdx (*now->thread)
#define __syncthreads() now->wait()
#define __syncwarp(mask) (void)__shfl_xor_sync(mask, 0, 0)
#define __shfl_xor_sync(mask, value, gap) (check_mask(mask, gap, kGroup), now->exchange(value, gap))
static void check_mask(unsigned mask, unsigned gap, unsigned group) {
  const unsigned own = threadIdx.x % 32;
  for (unsigned lane = 0; lane < 32; ++lane) {
    if ((mask >> lane & 1) != (lane / group == own / group)) __builtin_trap();
  }
  if ((mask >> (own ^ gap) & 1) == 0) __builtin_trap();
}
static unsigned long long atomicCAS(unsigned long long* at, unsigned long long old, unsigned long long value) {
  return __sync_val_compare_and_swap(at, old, value);
}
static long long __double_as_longlong(double number) { return __builtin_bit_cast(long long, number); }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
static void convert(const char*, unsigned short from, float& to) { to = __builtin_bit_cast(_Float16, from); }
static void convert(const char* instruction, float from, unsigned short& to) {
  const unsigned bits = __builtin_bit_cast(unsigned, from);
  if (!__builtin_strstr(instruction, "bf16")) to = __builtin_bit_cast(unsigned short, (_Float16)from);
  else to = from != from ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
static void convert(const char* instruction, const float (&from)[2], unsigned& to) {
  unsigned short halves[2];
  for (int i = 0; i < 2; ++i) convert(instruction, from[i], halves[i]);
  to = __builtin_bit_cast(unsigned, halves);
}
static void convert(const char*, const float (&from)[2], float& to) {
  to = from[1] > from[0] || from[1] != from[1] ? from[1] : from[0];
}
)";
constexpr const char* kAfter = R"(
extern "C" [[gnu::visibility("default")]] void run_thread(const void* words, size_t bytes, const Thread* thread) {
  if (bytes != sizeof(Arguments)) __builtin_trap();
  now = thread;
  dlop_elementwise(*(const Arguments*)words);
}
)";

using standard::cuda::Block, standard::cuda::Index;

struct Thread {
  const Index* block;
  const Index* thread;
  void (*wait)();
  double (*exchange)(double, unsigned);
};
using Grid = void(const void* words, size_t bytes, const Thread* thread);

Grid* build(const std::string& source) {
  std::string folder = std::filesystem::temp_directory_path() / "dlop-kernel-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) fail(DLOP_FAILED, "cannot make a folder for the kernel");
  std::ofstream(folder + "/kernel.cpp") << kBefore << source << kAfter;
  const std::string command = "cd '" + folder +
                              "' && cc -shared -fPIC -fsanitize=alignment -fsanitize-undefined-trap-on-error "
                              "-fvisibility=hidden kernel.cpp -lm -o kernel.so";
  // NOLINTNEXTLINE(bugprone-command-processor)
  if (std::system(command.c_str()) != 0) fail(DLOP_FAILED, "cannot compile the kernel in {}", folder);
  Grid* grid = SharedLibrary(folder + "/kernel.so").find<Grid>("run_thread");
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

void enqueue(Launch& launch, const std::function<void()>& task) {
  using Queue = void(void*, const std::function<void()>*);
  SharedLibrary("backend_ext_dev.so").find<Queue>("simulated_launch")(launch.stream(), &task);
}

class SimulatedElementwise final : public ElementwisePlan {
 public:
  explicit SimulatedElementwise(const DlopElementwise& function) : function_(function) {}

  void run(Launch& launch, const ElementwiseRequest& request) override {
    nvrtc::Invocation call;
    call.describe(function_, request);
    enqueue(launch, [call, grid = grid_for(expr::cuda_source(function_, call.variant))] {
      Index block, thread;
      const Thread now{&block, &thread};
      for (block.x = call.blocks; block.x-- > 0;) {
        for (thread.x = expr::kBlockThreads; thread.x-- > 0;)
          grid(call.words.data(), call.words.size() * sizeof(int64_t), &now);
      }
    });
  }

 private:
  const DlopElementwise function_;
};

class SimulatedRows final : public RowPlan {
 public:
  explicit SimulatedRows(const expr::Schedule& schedule) : call_(schedule) {}

  void run(Launch& launch, const RowRequest& request) override {
    call_.describe(launch, request);
    Grid* const grid = grid_for(expr::cuda_source(call_.schedule, call_.variant));
    for (const auto& start : call_.starts) {
      call_.words[0] = start.phase;
      enqueue(launch, [grid, words = call_.words, blocks = start.blocks, threads = call_.variant.threads()] {
        using namespace standard::cuda;
        static std::mutex one_at_a_time;
        const std::scoped_lock lock(one_at_a_time);
        static const Thread kNow{
            &blockIdx, &threadIdx, [] { Block::one().wait_for_block(); },
            [](double value, unsigned gap) { return Block::one().exchange(value, gap); }};
        blockDim.x = threads;
        for (blockIdx.x = blocks; blockIdx.x-- > 0;)
          Block::one().run([&] { grid(words.data(), words.size() * sizeof(int64_t), &kNow); });
      });
    }
  }

 private:
  nvrtc::RowInvocation call_;
};

std::unique_ptr<RowPlan> plan_rows(const expr::Schedule& schedule, std::span<const DlopPass> /*compiled*/) {
  return std::make_unique<SimulatedRows>(schedule);
}

std::unique_ptr<ElementwisePlan> plan(const DlopElementwise& function) {
  return std::make_unique<SimulatedElementwise>(function);
}

}  // namespace
}  // namespace dlop::impl

dlop::impl::ElementwisePlanner dlop_elementwise_planner() { return dlop::impl::plan; }
dlop::impl::RowPlanner dlop_row_planner() { return dlop::impl::plan_rows; }
