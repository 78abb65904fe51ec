// What a plugin's file exports, and what it needs of the system. No code of it runs.
#pragma once

#include <vector>

#include "check/base/finding.h"

namespace dlop::impl::check {

struct Linkage {
  std::vector<Finding> findings;
  std::vector<std::string> notes;
};

// `manylinux` names a policy, as "2_28". Refuses an unknown one, and a file that is no shared library.
Linkage check_linkage(const std::string& path, const std::string& manylinux);

}  // namespace dlop::impl::check
