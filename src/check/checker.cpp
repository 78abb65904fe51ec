// The parent process, which never loads the plugin: it starts workers, and shrinks and reports what they
// find.
#include <cstdio>
#include <map>
#include <sstream>
#include <utility>

#include "base/error.h"
#include "check/base/stack.h"
#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/job.h"
#include "check/judging/linkage.h"
#include "check/judging/probes.h"
#include "check/loading.h"
#include "check/reporting/progress.h"
#include "check/reporting/report.h"
#include "check/running/reference.h"
#include "check/running/runner.h"

namespace dlop::impl::check {
namespace {

using rules::Direction;

// What the parent knows of a form.
struct Form {
  int backward = -1;
  int tangent = -1;
  bool on_cpu = false;
  bool on_device = false;
  bool is_fusion = false;
  OpReport report;
  bool sound = true;                 // it can be run, to make calls for its backward and its tangent op
  bool takes_earlier_calls = false;  // its finding does
  bool visited = false;
  double vast_seconds = 0;  // that it and its derivatives have taken
};

class Checker {
 public:
  explicit Checker(const Options& options) : options_(options) { report_.path = options.plugin; }

  Report run() {
    const Linkage linkage = check_linkage(options_.plugin, options_.manylinux);
    if (options_.ops.empty()) {
      for (const Finding& finding : linkage.findings) add_finding(finding);
      report_.notes = linkage.notes;
    }
    find_device();
    if (!survey()) return report_;
    for (const int form : chosen_) check_op(form);
    for (const int form : chosen_) {
      if (forms_[form].backward < 0) note_loose_backward(forms_[form]);
      for (const Direction direction : {Direction::Backward, Direction::Tangent})
        check_derivative(form, direction);
    }
    for (const int form : chosen_) check_vast(form);
    note_what_is_left_out();
    for (const int form : chosen_) report_.ops.push_back(forms_[form].report);
    return report_;
  }

 private:
  std::string command(const std::string& more) const {
    const std::string& path = options_.plugin;
    std::string line =
        text("{} {}{}", options_.command, shell_word(path.starts_with('-') ? "./" + path : path), more);
    for (const std::string& other : options_.with) line += " --with=" + shell_word(other);
    if (options_.timeout != Options().timeout) line += text(" --timeout {}", options_.timeout);
    if (options_.reference) line += " --reference=" + shell_word(*options_.reference);
    if (options_.effort != Effort::Usual)
      line += options_.effort == Effort::Quick ? " --quick" : " --thorough";
    return line;
  }

  void add_finding(const Finding& finding) {
    const bool by_policy = finding.kind == Kind::NewerLibrary;
    report_.findings.push_back(
        {finding, "", "", {}, 0, command(by_policy ? " --manylinux " + options_.manylinux : "")});
  }

  void find_device() {
    const std::string name = options_.device.value_or("cuda");
    if (name == "cpu") return;
    try {
      const Outcome outcome =
          run_in_worker([&] { tell(text("{}", int{open_device(name).id().device_type})); },
                        std::max(options_.timeout, 60.0));
      if (outcome.finding) fail(DLOP_FAILED, "cannot use the device {}: {}", name, outcome.finding->message);
      device_type_ = std::stoi(outcome.lines.at(0));
      report_.device = name;
    } catch (const Error& error) {
      if (options_.device) throw;
      no_device_ = error.what();
    }
  }

  // Runs in a worker. It tells the library's name, the chosen forms, and then a line for each form.
  void describe_library() const {
    const DlopLibrary* library = nullptr;
    try {
      const Circumstance loading("as it loads");
      library = &load_plugin(options_);
      check_float_mode();
    } catch (const std::runtime_error& error) {
      found(Kind::LoadFailure, error.what());
    }
    tell(library->name);
    std::string chosen;
    for (const int form : chosen_forms(options_, *library)) chosen += text("{} ", form);
    tell(chosen);
    const std::vector<const Op*> forms = forms_of(*library);
    std::map<const Op*, int> positions{{nullptr, -1}};
    for (int i = 0; i < std::ssize(forms); ++i) positions[forms[i]] = i;
    for (const Op* form : forms) {
      tell(text("{} {} {:d} {:d} {:d} {} {}", positions[derivative_form(*form, Direction::Backward)],
                positions[derivative_form(*form, Direction::Tangent)], runs_on(*form, kDLCPU),
                runs_on(*form, device_type_), !form->fusions.empty(), form->name, label_of(*form)));
    }
  }

  bool survey() {
    const Outcome outcome = run_in_worker([&] { describe_library(); }, options_.timeout);
    if (outcome.finding) {
      add_finding(*outcome.finding);
      return false;
    }
    report_.library = outcome.lines.at(0);
    std::istringstream chosen(outcome.lines.at(1));
    for (int form = 0; chosen >> form;) chosen_.push_back(form);
    for (const std::string& line : std::span(outcome.lines).subspan(2)) {
      Form& form = forms_.emplace_back();
      std::istringstream fields(line);
      fields >> form.backward >> form.tangent >> form.on_cpu >> form.on_device >> form.is_fusion >>
          form.report.name >> std::ws;
      std::getline(fields, form.report.label);
    }
    const bool missed = std::ranges::any_of(chosen_, [&](int form) { return forms_[form].on_device; });
    if (missed && !no_device_.empty()) report_.notes.push_back("nothing was checked on a GPU; " + no_device_);
    return true;
  }

  bool is_chosen(int form) const { return std::ranges::find(chosen_, form) != chosen_.end(); }

  std::optional<int> forward_of(int index) const {
    const auto forward = std::ranges::find_if(
        forms_, [&](const Form& f) { return f.backward == index || f.tangent == index; });
    return forward == forms_.end() ? std::nullopt : std::optional<int>(forward - forms_.begin());
  }

  // A forward goes first, since the calls of its backward and its tangent op come from running it.
  void check_op(int index) {
    Form& form = forms_[index];
    if (std::exchange(form.visited, true)) return;
    if (const std::optional<int> at = forward_of(index); at && is_chosen(*at)) {
      check_op(*at);
      if (!forms_[*at].sound) {
        form.sound = false;
        form.report.unchecked =
            text("its calls come from {}, which has not passed", forms_[*at].report.label);
        return;
      }
    }
    const bool on_device = form.on_device && !report_.device.empty();
    if (form.on_cpu) run_to_end({index, {}, ""});
    if (form.on_cpu) check_history(index);
    if (on_device && !form.report.finding) run_to_end({index, {}, report_.device});
    if (!form.on_cpu && !on_device) form.report.unchecked = "it has no kernel for a device that is in use";
    form.sound = !form.report.finding && !form.report.unchecked;
  }

  // A finding that no call gives alone may come from a static variable, which is the plainer fault.
  void check_history(int index) {
    OpReport& report = forms_[index].report;
    if (report.finding ? !forms_[index].takes_earlier_calls : report.unchecked.has_value()) return;
    run_to_end({.form = index, .stage = Stage::History});
  }

  void check_vast(int index) {
    const Form& form = forms_[index];
    if (options_.effort == Effort::Quick || options_.call || !form.on_cpu || !form.sound) return;
    if (form.report.finding || form.report.implicated) return;
    double& spent = forms_[forward_of(index).value_or(index)].vast_seconds;
    const double before = workers_seconds();
    run_to_end({.form = index, .stage = Stage::Vast, .spent = spent});
    spent += workers_seconds() - before;
  }

  void note_what_is_left_out() {
    if (options_.call) return;
    report_.left_out = left_out_at(options_.effort);
    if (options_.effort == Effort::Quick) report_.left_out.emplace_back(kVastCalls);
    std::vector<std::string> uncovered;
    for (const int form : chosen_) {
      if (!has_reference(forms_[form].report.name) && !forward_of(form))
        uncovered.push_back(forms_[form].report.label);
    }
    if (uses_reference() && !uncovered.empty())
      report_.notes.push_back("the reference has no function for " + join(uncovered));
  }

  // Names alone tie no op to its backward, which is easy to forget. A fusion has none by design.
  void note_loose_backward(Form& form) const {
    const std::string name = form.report.name + "_backward";
    if (!form.is_fusion && std::ranges::any_of(forms_, [&](const Form& f) { return f.report.name == name; }))
      form.report.notes.push_back(
          text("it has no gradient, since it does not name {} as its backward", name));
  }

  void check_derivative(int index, Direction direction) {
    Form& form = forms_[index];
    const bool is_backward = direction == Direction::Backward;
    const int other = is_backward ? form.backward : form.tangent;
    if (other < 0 || !form.sound || form.report.finding) return;
    Form& derivative = forms_[other];
    if (!derivative.sound) {
      form.report.unchecked = text("its {} comes from {}, which has not passed",
                                   is_backward ? "gradient" : "tangent", derivative.report.label);
    } else if (form.on_cpu && derivative.on_cpu) {
      run_to_end({index, direction, ""});
    } else if (!report_.device.empty()) {
      run_to_end({index, direction, report_.device});
    }
    if (const auto& finding = form.report.finding) {
      derivative.report.implicated =
          text("it is part of the {} finding of {}", name_of(finding->kind), form.report.label);
    }
  }

  Outcome work(const Options& options, const Job& job, double timeout) {
    const auto show = [&](int call) {
      const char* doing = job.shrinking                 ? "a smaller call"
                          : job.derivative              ? "derivatives"
                          : job.stage == Stage::History ? "new processes"
                          : job.stage == Stage::Vast    ? kVastCalls
                                                        : "calls";
      progress_.show(text("op {} of {}, {}: {}{}", std::ranges::find(chosen_, job.form) - chosen_.begin() + 1,
                          chosen_.size(), forms_[job.form].report.label, doing,
                          call < 0 ? "" : text(" ({})", call + 1)));
    };
    // A GPU may take long to start.
    return run_in_worker([&] { run_job(options, job); }, job.device.empty() ? timeout : 3 * timeout, show);
  }

  // Whether the call of a finding gives it in a fresh process too.
  bool shows_alone(const Job& job, const Outcome& outcome) {
    Options alone = options_;
    alone.call = outcome.place.source;
    alone.seed = outcome.place.seed;
    const std::optional<Finding> again = work(alone, job, options_.timeout).finding;
    return again && again->kind == outcome.finding->kind;
  }

  void run_to_end(const Job& job) try {
    OpReport& report = forms_[job.form].report;
    Outcome outcome = work(options_, job, options_.timeout);
    for (const std::string& line : outcome.lines) {
      const std::string body = (job.device.empty() ? "" : text("on {}, ", job.device)) + line.substr(1);
      if (line[0] == kCalls) report.calls += std::stoll(line.substr(1));
      if (line[0] == kUnchecked) report.unchecked = body;
      auto& list = line[0] == kNote ? report.notes : report.left_out;
      if ((line[0] == kNote || line[0] == kLeftOut) && std::ranges::find(list, body) == list.end())
        list.push_back(body);
    }
    if (!outcome.finding) return;
    const bool in_call = outcome.place.index >= 0;
    bool by_call = in_call;
    if (in_call && !options_.call) {
      shrink(job, outcome);
      by_call = outcome.finding->kind == Kind::Hang || shows_alone(job, outcome);
      forms_[job.form].takes_earlier_calls = !by_call;
      if (!by_call)
        outcome.finding->message += "\nThat call alone was sound, so it takes earlier calls, or chance";
    }
    const Place& place = outcome.place;
    const uint64_t seed = by_call ? place.seed : options_.seed;
    std::string more = " " + report.name;
    if (by_call) more += " --call " + shell_word(place.source);
    more += text(" --seed {}{}", seed, job.device.empty() ? "" : " --device " + job.device);
    report.finding = {*outcome.finding, report.name, job.device, {}, seed, command(more)};
    if (in_call) report.finding->call = place.call;
  } catch (const Error& error) {
    forms_[job.form].report.unchecked = error.what();
  }

  // Replaces the outcome with that of ever smaller calls that fail in the same way.
  void shrink(Job job, Outcome& outcome) {
    const bool hangs = outcome.finding->kind == Kind::Hang;
    ShrinkPath& path = job.shrinking.emplace(ShrinkPath{outcome.place.index, outcome.place.probe});
    const double end = workers_seconds() + (options_.effort == Effort::Thorough ? 60 : 5);
    for (int budget = hangs ? 6 : 80; budget > 0 && (hangs || workers_seconds() < end); --budget) {
      const Outcome smaller = work(options_, job, hangs ? std::min(options_.timeout, 2.0) : options_.timeout);
      if (!smaller.finding || smaller.place.index < 0) return;
      if (smaller.finding->kind == outcome.finding->kind) {
        outcome = smaller;
        path.steps.push_back(smaller.place.index);
        path.next = 0;
      } else if (smaller.finding->kind == Kind::Hang) {
        return;
      } else {
        path.next = smaller.place.index + 1;
      }
    }
  }

  const Options& options_;
  Report report_;
  Progress progress_;
  int32_t device_type_ = kDLCUDA;
  std::string no_device_;  // why there is none
  std::vector<Form> forms_;
  std::vector<int> chosen_;
};

}  // namespace

bool check_plugin(const Options& options) {
  std::vector<std::string> plugins = options.with;
  plugins.push_back(options.plugin);
  set_plugin_files(std::move(plugins));
  const Report report = Checker(options).run();
  std::fputs((options.json ? as_json : as_text)(report).c_str(), stdout);
  return report.passed();
}

}  // namespace dlop::impl::check
