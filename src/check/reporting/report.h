#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "check/base/finding.h"

namespace dlop::impl::check {

// A finding, with where it is and how to see it again.
struct Evidence : Finding {
  std::string op;  // empty for one about the whole library
  std::string device;
  std::optional<std::string> call;
  uint64_t seed = 0;
  std::string replay;
};

struct OpReport {
  std::string name;
  std::string label;
  int64_t calls = 0;
  std::optional<Evidence> finding;
  std::optional<std::string> implicated;  // why it fails with a finding that is its forward's
  std::optional<std::string> unchecked;   // why
  std::vector<std::string> notes;
  std::vector<std::string> left_out;  // to save time
};

struct Report {
  std::string path;
  std::string library;
  std::string device;              // the GPU that was used too, if any
  std::vector<Evidence> findings;  // about the whole library
  std::vector<std::string> notes;
  std::vector<std::string> left_out;  // for every op, to save time
  std::vector<OpReport> ops;

  bool passed() const;
};

std::string as_text(const Report& report);
std::string as_json(const Report& report);

}  // namespace dlop::impl::check
