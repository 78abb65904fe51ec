// dlop-check: the program behind `dlop check` and `dlop bench`, which CTest runs directly.
#include <getopt.h>
#include <sys/prctl.h>

#include <charconv>
#include <csignal>
#include <cstdio>
#include <stdexcept>

#include "check/base/finding.h"
#include "check/base/text.h"
#include "check/options.h"
#include "check/running/reference.h"

namespace dlop::impl::check {
namespace {

constexpr const char* kUsage =
    "usage: dlop-check X.so [OP...] [--call CALL] [--seed N] [--device NAME] [--with Y.so] [--json]\n"
    "                  [--timeout SECONDS] [--manylinux POLICY] [--quick | --thorough]\n"
    "       dlop-check --bench X.so [OP...] [--call CALL] [--seed N] [--device NAME] [--with Y.so] [--json]\n"
    "                  [--threads N]\n";

struct BadUsage : std::runtime_error {
  using runtime_error::runtime_error;
};

template <typename Number>
Number number(std::string_view option, std::string_view word, Number least, Number most) {
  Number value{};
  const auto [end, error] = std::from_chars(word.begin(), word.end(), value);
  if (error != std::errc() || end != word.end() || !(least <= value && value <= most)) {
    throw BadUsage(text("--{} must be a number from {} to {}; got '{}'", option, least, most, word));
  }
  return value;
}

// Nothing if help is wanted.
std::optional<Options> read_options(int argc, char** argv) {
  constexpr option kOptions[] = {{"bench", no_argument},
                                 {"call", required_argument},
                                 {"device", required_argument},
                                 {"help", no_argument},
                                 {"json", no_argument},
                                 {"manylinux", required_argument},
                                 {"quick", no_argument},
                                 {"reference", required_argument},
                                 {"reference-link", required_argument},
                                 {"thorough", no_argument},
                                 {"seed", required_argument},
                                 {"threads", required_argument},
                                 {"timeout", required_argument},
                                 {"with", required_argument},
                                 {}};
  Options options;
  // The `dlop` command gives its own words as the program's name. To end that command is to end this one.
  const bool by_dlop = argv[0] == std::string_view("dlop check");
  options.command = by_dlop ? argv[0] : shell_word(argv[0]);
  if (by_dlop) prctl(PR_SET_PDEATHSIG, SIGTERM);
  bool linked = false;
  opterr = 0;
  for (int index = 0, result = 0; (result = getopt_long(argc, argv, "", kOptions, &index)) != -1;) {
    if (result != 0) throw BadUsage(text("'{}' is not an option, or lacks its value", argv[optind - 1]));
    const std::string_view name = kOptions[index].name;
    if (name == "help") return {};
    if (name == "bench") options.bench = true;
    if (name == "json") options.json = true;
    if (name == "call") options.call = optarg;
    if (name == "device") options.device = optarg;
    if (name == "manylinux") options.manylinux = optarg;
    if (name == "quick") options.effort = Effort::Quick;
    if (name == "thorough") options.effort = Effort::Thorough;
    if (name == "reference") options.reference = optarg;
    if (name == "reference-link") use_reference(optarg);
    linked |= name == "reference-link";
    if (name == "with") options.with.emplace_back(optarg);
    if (name == "seed") options.seed = number<uint64_t>(name, optarg, 0, UINT64_MAX);
    if (name == "threads") options.threads = number(name, optarg, 1, 4096);
    if (name == "timeout") options.timeout = number(name, optarg, 0.1, 1e6);
  }
  if (optind == argc) throw BadUsage("name a plugin");
  if (options.reference && !linked)
    throw BadUsage("--reference needs Python, so give it to the dlop command");
  options.plugin = argv[optind];
  options.ops.assign(argv + optind + 1, argv + argc);
  if (options.call && options.ops.empty()) throw BadUsage("--call needs the name of an op");
  return options;
}

int run_command(int argc, char** argv) {
  const auto complain = [](std::string_view message, int status) {
    std::fprintf(stderr, "dlop: error: %s\n", printable(message).c_str());
    return status;
  };
  try {
    const std::optional<Options> options = read_options(argc, argv);
    if (!options) return std::fputs(kUsage, stdout) < 0;
    const bool passed = options->bench ? bench_plugin(*options) : check_plugin(*options);
    if (std::fflush(stdout) != 0) return complain("cannot write the report", 1);
    return passed ? 0 : 1;
  } catch (const BadUsage& error) {
    return complain(error.what(), 2);
  } catch (const std::exception& error) {
    return complain(error.what(), 1);
  } catch (const Finding& finding) {
    return complain(finding.message, 1);
  }
}

}  // namespace
}  // namespace dlop::impl::check

int main(int argc, char** argv) { return dlop::impl::check::run_command(argc, argv); }
