#include "check/reporting/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <utility>

namespace dlop::impl::check {

Progress::Progress() {
  const char* terminal = std::getenv("TERM");
  is_wanted_ = isatty(STDERR_FILENO) != 0 && (terminal == nullptr || terminal != std::string_view("dumb"));
}

void Progress::show(const std::string& line) {
  if (!is_wanted_ || std::exchange(shown_, line) == line) return;
  // A line that wraps could not be written over.
  winsize window{};
  const int width = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0 ? window.ws_col : 80;
  std::fprintf(stderr, "\r%.*s\033[K", width - 1, line.c_str());
}

}  // namespace dlop::impl::check
