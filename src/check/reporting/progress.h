#pragma once

#include <string>

namespace dlop::impl::check {

// One line on the standard error that says what is being done, if that is a terminal. It is gone at the end.
class Progress {
 public:
  Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { show(""); }

  void show(const std::string& line);

 private:
  bool is_wanted_;
  std::string shown_;
};

}  // namespace dlop::impl::check
