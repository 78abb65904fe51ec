#include "check/base/worker.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/times.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <memory>
#include <set>
#include <utility>

#include "base/error.h"
#include "check/base/stack.h"
#include "check/base/text.h"

namespace dlop::impl::check {
namespace {

template <size_t Capacity>
struct FixedText {
  size_t size;
  char bytes[Capacity];

  void append(std::string_view more) { size += more.copy(bytes + size, Capacity - size); }
  void assign(std::string_view all) { size = all.copy(bytes, Capacity); }
  std::string_view view() const { return {bytes, std::min(size, Capacity)}; }
};

// Memory that a worker shares with its parent, so that it outlives any death. It starts as zeros.
struct Board {
  enum class State { Working, Done, Found, Failed };
  std::atomic<uint64_t> beats;
  State state;
  Kind kind;
  int index;
  int probe;
  uint64_t seed;
  Stack stack;
  FixedText<4096> circumstance;
  FixedText<8192> message;
  FixedText<1 << 20> call;
  FixedText<1 << 20> source;
  FixedText<1 << 24> lines;  // each ends with a zero byte
};

Board* board = nullptr;
std::optional<Kind> blamed;
std::set<std::string> topics;  // of the notes so far
std::atomic<pid_t> group = 0;  // of the worker and all that its plugin starts

void end_group() {
  if (const pid_t leader = group.exchange(0)) kill(-leader, SIGKILL);
}

void end_with_group(int signal) {
  end_group();
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

[[noreturn]] void fail_to(const char* action) {
  fail(DLOP_FAILED, "cannot {}: {}", action, std::strerror(errno));
}

[[noreturn]] void work(const std::function<void()>& job, int output) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  setpgid(0, 0);
  const rlimit no_core{0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  dup2(open("/dev/null", O_RDONLY), STDIN_FILENO);
  dup2(output, STDOUT_FILENO);
  dup2(output, STDERR_FILENO);
  record_stack_in(board->stack);
  std::atexit([] {
    if (board->state == Board::State::Working) record_stack();
  });
  try {
    job();
  } catch (const Finding& thrown) {
    board->kind = thrown.kind;
    board->message.assign(thrown.message);
    board->state = Board::State::Found;
    _exit(0);
  } catch (const std::exception& error) {
    board->message.assign(error.what());
    board->state = Board::State::Failed;
    _exit(0);
  }
  set_place({});
  board->circumstance.assign("as the process ends");
  board->state = Board::State::Done;
  std::exit(0);  // which runs the plugin's destructors
}

// Waits for the worker, and keeps the end of what it prints. Returns its status, or nothing if it hangs.
std::optional<int> watch(pid_t worker, int output, double timeout, std::string& printed,
                         const std::function<void()>& waiting) {
  using Clock = std::chrono::steady_clock;
  constexpr size_t kMostKept = 600;
  pollfd pipe{output, POLLIN, 0};
  const auto read_some = [&](int milliseconds) {
    if (poll(&pipe, 1, milliseconds) <= 0) return false;
    char buffer[65536];
    const ssize_t count = read(output, buffer, sizeof buffer);
    if (count <= 0) pipe.fd = -1;
    printed.append(buffer, std::max<ssize_t>(count, 0));
    printed.erase(0, printed.size() - std::min(printed.size(), kMostKept));
    return count > 0;
  };

  uint64_t beats = 0;
  int status = 0;
  for (auto last_beat = Clock::now(); waitpid(worker, &status, WNOHANG) != worker;) {
    read_some(pipe.fd < 0 ? 1 : 50);
    waiting();
    if (const uint64_t now = board->beats; std::exchange(beats, now) != now) last_beat = Clock::now();
    if (std::chrono::duration<double>(Clock::now() - last_beat).count() > timeout) {
      kill(worker, SIGKILL);
      waitpid(worker, &status, 0);
      return {};
    }
  }
  read_some(0);
  return status;
}

std::string under_circumstance(std::string_view message) {
  if (board == nullptr || board->circumstance.size == 0) return std::string(message);
  return text("{}, {}", board->circumstance.view(), message);
}

std::string signal_name(int number) {
  constexpr std::pair<int, const char*> kUsual[] = {
      {SIGSEGV, "SIGSEGV"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},  {SIGILL, "SIGILL"},
      {SIGABRT, "SIGABRT"}, {SIGTRAP, "SIGTRAP"}, {SIGKILL, "SIGKILL"}};
  for (const auto& [own, name] : kUsual) {
    if (own == number) return name;
  }
  return text("signal {}", number);
}

std::optional<Finding> verdict(std::optional<int> status, double timeout, std::string printed) {
  if (board->state == Board::State::Failed) fail(DLOP_FAILED, "{}", board->message.view());
  if (board->state == Board::State::Found)
    return Finding{board->kind, std::string(board->message.view()) + describe(board->stack)};
  if (board->state == Board::State::Done && status == 0) return {};
  std::string what =
      !status ? text("it did not return within {} s", timeout)
      : WIFSIGNALED(*status)
          ? text("it died of {} ({})", signal_name(WTERMSIG(*status)), strsignal(WTERMSIG(*status)))
          : text("it ended the process, with status {}", WEXITSTATUS(*status));
  what += describe(board->stack);
  printed.erase(printed.find_last_not_of('\n') + 1);
  if (!printed.empty()) what += text("\nIt last printed:\n{}", printed);
  return Finding{status ? Kind::Crash : Kind::Hang, under_circumstance(what)};
}

}  // namespace

Outcome run_in_worker(const std::function<void()>& job, double timeout,
                      const std::function<void(int)>& waiting) {
  void* shared = mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  int ends[2];
  if (shared == MAP_FAILED || pipe(ends) != 0) fail_to("set up a child process");
  Board* const outer = std::exchange(board, static_cast<Board*>(shared));
  set_place({});
  std::fflush(nullptr);
  std::signal(SIGCHLD, SIG_DFL);  // if our own parent ignores it, there would be no status to wait for
  for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGTERM}) {
    if (std::signal(signal, end_with_group) == SIG_IGN) std::signal(signal, SIG_IGN);
  }
  const pid_t worker = fork();
  if (worker < 0) fail_to("start a child process");
  if (worker == 0) work(job, ends[1]);
  setpgid(worker, worker);
  group = worker;
  close(ends[1]);
  std::string printed;
  const std::optional<int> status = watch(worker, ends[0], timeout, printed, [&] {
    if (outer != nullptr) ++outer->beats;
    if (waiting) waiting(board->index);
  });
  end_group();
  close(ends[0]);

  const auto release = [outer](Board* own) {
    board = outer;
    munmap(own, sizeof(Board));
  };
  const std::unique_ptr<Board, decltype(release)> own(board, release);
  Outcome outcome{verdict(status, timeout, printed),
                  {board->index, board->probe, board->seed, std::string(board->call.view()),
                   std::string(board->source.view())}};
  for (std::string_view rest = board->lines.view(); !rest.empty();) {
    const std::string& line = outcome.lines.emplace_back(rest.substr(0, rest.find('\0')));
    rest.remove_prefix(std::min(rest.size(), line.size() + 1));
  }
  return outcome;
}

double workers_seconds() {
  tms taken{};
  times(&taken);
  return static_cast<double>(taken.tms_cutime + taken.tms_cstime) / static_cast<double>(sysconf(_SC_CLK_TCK));
}

void heartbeat() {
  if (board != nullptr) ++board->beats;
}

void set_place(const Place& place) {
  if (board == nullptr) return;
  board->index = place.index;
  board->probe = place.probe;
  board->seed = place.seed;
  board->call.assign(place.call);
  board->source.assign(place.source);
}

void tell(std::string_view line) {
  if (board == nullptr) return;
  board->lines.append(std::string(line) + '\0');
}

void tell(Told kind, std::string_view words) { tell(text("{}{}", char{kind}, words)); }

void note(const std::string& topic, std::string_view words) {
  if (board == nullptr || !topics.insert(topic).second) return;
  tell(kNote, text("for {}, {}", board->call.view(), under_circumstance(words)));
}

bool has_noted(const std::string& topic) { return topics.contains(topic); }

Circumstance::Circumstance(std::string_view words, std::optional<Kind> blame) : outer_blame_(blamed) {
  if (blame) blamed = blame;
  if (board == nullptr) return;
  outer_size_ = board->circumstance.size;
  if (outer_size_ > 0) board->circumstance.append(", ");
  board->circumstance.append(words);
}

Circumstance::~Circumstance() {
  if (board != nullptr) board->circumstance.size = outer_size_;
  blamed = outer_blame_;
}

Finding finding(Kind kind, std::string_view message) {
  return {blamed.value_or(kind), under_circumstance(message)};
}

void give_up() {
  board->state = Board::State::Done;
  _exit(0);
}

void die_of(Kind kind, std::string_view message) {
  static std::atomic_flag dying;
  while (dying.test_and_set()) pause();
  board->kind = blamed.value_or(kind);
  board->message.assign(board->circumstance.view());
  if (board->circumstance.size > 0) board->message.append(", ");
  board->message.append(message);
  board->state = Board::State::Found;
  record_stack();
  _exit(0);
}

}  // namespace dlop::impl::check
