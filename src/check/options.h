#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "check/calls/schedule.h"

namespace dlop::impl::check {

// The command line. docs/cli.md describes it.
struct Options {
  std::string command;  // how a shell runs this program
  std::string plugin;
  std::vector<std::string> ops;  // empty for all
  std::vector<std::string> with;
  std::optional<std::string> call;
  std::optional<std::string> device;
  std::string manylinux = "2_35";
  std::optional<std::string> reference;  // the file's name, for replays
  Effort effort = Effort::Usual;
  uint64_t seed = 0;
  double timeout = 10;
  int threads = 0;
  bool json = false;
  bool bench = false;
};

// Each prints its report, and returns whether all was well.
bool check_plugin(const Options& options);
bool bench_plugin(const Options& options);

}  // namespace dlop::impl::check
