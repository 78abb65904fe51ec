#include "check/reporting/report.h"

#include <algorithm>
#include <map>

#include "check/base/text.h"

namespace dlop::impl::check {
namespace {

// "    name: body", with later lines of the body under its first.
std::string field(std::string_view name, std::string_view body) {
  std::string lines = text("    {:<8}", name);
  for (const char c : body) c == '\n' ? lines += "\n            " : lines += c;
  return lines + '\n';
}

std::string finding_text(const Evidence& finding, const std::string& label) {
  const std::string where = finding.device.empty() ? "" : " on " + finding.device;
  std::string lines =
      text("FAIL {}: {}{}\n", label, name_of(finding.kind), where) + field("what:", finding.message);
  if (finding.call) lines += field("call:", *finding.call);
  return lines + field("replay:", finding.replay);
}

std::string json_or_null(const std::optional<std::string>& value) {
  return value ? json_string(*value) : "null";
}

std::string json_list(const std::vector<std::string>& items) {
  return items.empty() ? "[]" : text("[\n    {}\n  ]", join(items, ",\n    "));
}

std::string json_strings(std::vector<std::string> items) {
  std::ranges::transform(items, items.begin(), json_string);
  return bracketed(items);
}

std::string finding_json(const Evidence& finding) {
  return text(
      R"({{"kind": "{}", "op": {}, "device": {}, "message": {}, "call": {}, "seed": {}, "replay": {}}})",
      name_of(finding.kind), finding.op.empty() ? "null" : json_string(finding.op),
      json_string(finding.device.empty() ? "cpu" : finding.device), json_string(finding.message),
      json_or_null(finding.call), finding.seed, json_string(finding.replay));
}

std::string counted(size_t count, std::string_view noun) {
  return text("{} {}{}", count, noun, count == 1 ? "" : "s");
}

// What every op's check lacks, and then each thing that some lack, with their names.
std::string left_out_text(const Report& report) {
  std::map<std::string, std::vector<std::string>> ops_without;
  for (const OpReport& op : report.ops) {
    for (const std::string& what : op.left_out) ops_without[what].push_back(op.label);
  }
  std::vector<std::string> items = report.left_out;
  for (const auto& [what, labels] : ops_without) items.push_back(text("{}, for {}", what, join(labels)));
  return items.empty() ? "" : text("left out, to save time: {}\n", join(items, "; "));
}

}  // namespace

bool Report::passed() const {
  return findings.empty() && std::ranges::none_of(ops, [](auto& op) { return op.finding || op.unchecked; });
}

std::string as_text(const Report& report) {
  std::string lines;
  size_t findings = report.findings.size();
  size_t unchecked = 0;
  for (const Evidence& finding : report.findings) lines += finding_text(finding, report.path);
  for (const OpReport& op : report.ops) {
    findings += op.finding.has_value();
    unchecked += !op.finding && !op.implicated && op.unchecked;
    lines += op.finding      ? finding_text(*op.finding, op.label)
             : op.implicated ? text("FAIL {}\n", op.label) + field("why:", *op.implicated)
             : op.unchecked  ? text("UNCHECKED {}\n", op.label) + field("why:", *op.unchecked)
                             : text("ok   {} ({})\n", op.label, counted(op.calls, "call"));
    for (const std::string& note : op.notes) lines += field("note:", note);
  }
  for (const std::string& note : report.notes) lines += text("note: {}\n", note);
  lines += left_out_text(report);
  return printable(lines + text("{}: {}, {}{}\n", report.library.empty() ? report.path : report.library,
                                counted(report.ops.size(), "op"), counted(findings, "finding"),
                                unchecked > 0 ? text(", {} unchecked", unchecked) : ""));
}

std::string as_json(const Report& report) {
  std::vector<std::string> findings;
  std::vector<std::string> ops;
  std::ranges::transform(report.findings, std::back_inserter(findings), finding_json);
  for (const OpReport& op : report.ops) {
    if (op.finding) findings.push_back(finding_json(*op.finding));
    ops.push_back(text(
        R"({{"name": {}, "form": {}, "status": "{}", "calls": {}, "reason": {}, "notes": {}, "left_out": {}}})",
        json_string(op.name), json_string(op.label),
        op.finding || op.implicated ? "failed"
        : op.unchecked              ? "unchecked"
                                    : "passed",
        op.calls, op.finding ? "null" : json_or_null(op.implicated ? op.implicated : op.unchecked),
        json_strings(op.notes), json_strings(op.left_out)));
  }
  std::vector<std::string> devices{"cpu"};
  if (!report.device.empty()) devices.push_back(report.device);
  return text(R"({{
  "path": {},
  "library": {},
  "passed": {},
  "devices": {},
  "findings": {},
  "ops": {},
  "notes": {},
  "left_out": {}
}}
)",
              json_string(report.path), report.library.empty() ? "null" : json_string(report.library),
              report.passed(), json_strings(devices), json_list(findings), json_list(ops),
              json_strings(report.notes), json_strings(report.left_out));
}

}  // namespace dlop::impl::check
