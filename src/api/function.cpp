#include "api/function.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "api/engine.h"
#include "api/strings.h"
#include "api/training.h"
#include "autodiff/vmap.h"
#include "backends/cpu/backend.h"
#include "backends/cpu/parallel.h"
#include "backends/pjrt/backend.h"
#include "backends/pjrt/discovery.h"
#include "ir/lookup.h"
#include "ir/order.h"
#include "ir/queries.h"
#include "regraft/message.h"
#include "regraft/named.h"

namespace regraft {
namespace {

constexpr size_t kKeptSpecializations = 16;
/// Of large programs fewer are kept, since each node takes about 2 KiB.
constexpr size_t kKeptNodes = 32768;
constexpr size_t kFewestSpecializations = 4;
constexpr size_t kKeptFamilies = 8;
constexpr int64_t kLargestBakedArgument = 64;

bool cannot_run(const ir::Node& node) {
  return node.dialect && node.role == ir::Role::computed && node.dialect->obstacle(node);
}

/// An input may also be the output of a node that cannot run, such as the end of an input pipeline.
bool needs_feed(const ir::Graph& graph, Tensor copy) {
  if (copy->producer().role == ir::Role::input) return true;
  return !copy->users().empty() && cannot_run(copy->producer()) &&
         std::ranges::count(graph.inputs, copy->source, &NamedTensors::value_type::second) > 0;
}

void check_all_fed(const ir::Graph& graph, const ir::Graph& snapshot) {
  const std::unordered_set<Tensor> fed(snapshot.parameters().begin(), snapshot.parameters().end());
  std::string missing;
  for (const ir::Node* node : ir::live_nodes(snapshot)) {
    for (const Tensor output : node->outputs()) {
      if (fed.contains(output) || !needs_feed(graph, output)) continue;
      const Tensor input = output->source;
      missing +=
          text("{}{} ({})", missing.empty() ? "" : ", ", quote(name_among(graph.inputs, input)), input->declared);
    }
  }
  if (!missing.empty()) fail("missing a feed for {}", missing);
}

/// The ops of the nodes that cannot run, each once.
std::vector<std::string> missing_ops(const ir::Graph& snapshot) {
  std::vector<std::string> ops;
  std::unordered_set<const ir::Graph*> seen;
  for (std::vector<const ir::Graph*> pending{&snapshot}; !pending.empty();) {
    const ir::Nodes nodes = ir::live_nodes(*pending.back());
    pending.pop_back();
    for (const ir::Node* node : nodes) {
      if (cannot_run(*node) && std::ranges::count(ops, node->op) == 0) ops.push_back(node->op);
      for (const ir::Region& region : node->regions) {
        if (seen.insert(region.graph.get()).second) pending.push_back(region.graph.get());
      }
    }
  }
  return ops;
}

/// The start of a message about the model as a whole.
std::string file_of(const ir::Graph& graph) {
  for (const ir::Node* node : graph.nodes()) {
    if (node->dialect) return node->dialect->file() + ": ";
  }
  return {};
}

bool has_vmap(const ir::Graph& snapshot) {
  return std::ranges::any_of(snapshot.nodes(), [](const ir::Node* outer) {
    return ir::holds_within(*outer, [](const ir::Node& node) { return node.is(ops::vmap_op); });
  });
}

bool is_stale(const ConstantVersions& constants) {
  return std::ranges::any_of(constants,
                             [](const auto& constant) { return constant.first->version() != constant.second; });
}

std::vector<ArrayOrSequence> as_arguments(const std::vector<Array>& arrays) { return {arrays.begin(), arrays.end()}; }

const Backend& backend_for(const RunOptions& options) {
  const Backend& host = cpu::backend(options.precision);
  return options.device == "cpu" ? host : pjrt::backend(pjrt::open_device(options.device), options.precision, host);
}

KeySource keys_from(std::optional<uint64_t> seed) {
  return seed ? KeySource([key = static_cast<int64_t>(*seed)] { return key; }) : draw_run_key;
}

}  // namespace

CompiledFunction::CompiledFunction(const ir::Graph& graph, const std::vector<Fetch>& fetches, const Tensors& inputs,
                                   const RunOptions& options, std::shared_ptr<Pool> pool)
    : options_(options), backend_(backend_for(options)), pool_(std::move(pool)) {
  if (options.memory_budget && *options.memory_budget < 0) fail("a memory budget cannot be {}", *options.memory_budget);
  for (const Tensor kept : options.keep) ir::check_member(graph, kept);
  std::unordered_set<Tensor> seen;
  for (const Tensor input : inputs) {
    ir::check_member(graph, input);
    inputs_.push_back(
        {"the feed for " + quote(name_among(graph.inputs, input)), ir::expected_type(input), container_of(input)});
    if (!seen.insert(input).second) fail("{} is given twice", inputs_.back().description);
  }
  Tensors results;
  ir::Nodes targets;
  for (const Fetch& fetch : fetches) {
    fetched_.emplace_back();
    if (std::holds_alternative<Tensor>(fetch)) {
      ir::check_member(graph, results.emplace_back(std::get<Tensor>(fetch)));
      fetched_.back() = container_of(results.back());
    } else {
      ir::check_member(graph, *targets.emplace_back(std::get<Node>(fetch).operator->()));
    }
  }
  if (const auto advice = advice_on_strings(graph, results, inputs)) unsupported("{}{}", file_of(graph), *advice);
  const RunSnapshot run = snapshot_run(graph, inputs, results, targets, options.training, options.keep);
  snapshot_ = run.graph;
  training_ = run.training;
  check_all_fed(graph, *snapshot_);
}

bool CompiledFunction::Specialization::fits(const std::vector<Datum>& given, const std::vector<Input>& inputs,
                                            int given_threads) const {
  for (size_t i = 0; i < given.size(); ++i) {
    const auto& [dtype, shape, baked, list] = arguments[i];
    const Array& array = given[i].array;
    const bool is_same = list ? alike(*list, type_of(*given[i].list, inputs[i].type, inputs[i].description))
                              : dtype == array.dtype() && shape == array.shape() && (!baked || baked == array);
    if (!is_same) return false;
  }
  return threads == given_threads;
}

Lowered CompiledFunction::lower_for(const std::vector<Facts>& feeds, Assumptions& assumptions) const {
  const AssumptionScope gathering(assumptions);
  const auto label_if_kept = [&](Tensor tensor) { return std::ranges::count(options_.keep, tensor) > 0 ? "kept" : ""; };
  return lower(
      *snapshot_, feeds,
      {.training = training_, .label_for = label_if_kept, .recognizes = true, .loops_over_rows = loops_over_rows_});
}

CompiledFunction::Specialization CompiledFunction::specialize(const std::vector<Datum>& arguments, int threads) {
  Specialization result{{}, threads};
  std::vector<Facts> feeds;
  for (const auto& [argument, list] : arguments) {
    if (list) {
      const Input& input = inputs_[feeds.size()];
      feeds.push_back({type_of(*list, input.type, input.description)});
      result.arguments.push_back({.list = feeds.back().type});
      continue;
    }
    const bool is_baked = argument.size() <= kLargestBakedArgument &&
                          baking_ >= (is_inexact(argument.dtype()) ? Baking::everything : Baking::integers);
    feeds.push_back({Type::of(argument), is_baked ? argument.clone() : Array()});
    result.arguments.push_back({argument.dtype(), argument.shape(), feeds.back().known});
  }
  Assumptions assumptions;
  Lowered lowered = lower_for(feeds, assumptions);
  for (const Assumptions::Choice& choice : assumptions.choices) result.choices.push_back(choice.answer);
  is_large_ = is_worth_generalizing(*lowered.graph);
  result.constants = std::move(lowered.constants);
  result.executable = std::make_shared<Executable>(std::move(lowered.graph), backend(), options_.memory_budget);
  return result;
}

CompiledFunction::Specialization CompiledFunction::specialize_with_baking(const std::vector<Datum>& arguments,
                                                                          int threads) {
  while (true) {
    try {
      return specialize(arguments, threads);
    } catch (const Error& error) {
      if (error.kind() == Error::Kind::unsupported) {
        // Lowering stops at the first, and finding the others one run at a time is slow work.
        const std::vector<std::string> ops = missing_ops(*snapshot_);
        if (ops.size() > 1) unsupported("{}. The ops that cannot run are {}", error.what(), quote_all(ops, ops.size()));
      }
      if (error.kind() == Error::Kind::memory && has_vmap(*snapshot_) && !std::exchange(loops_over_rows_, true))
        continue;
      if (error.kind() != Error::Kind::needs_constant || baking_ == Baking::everything) throw;
      baking_ = baking_ == Baking::nothing ? Baking::integers : Baking::everything;
    }
  }
}

const CompiledFunction::Specialization& CompiledFunction::keep(Specialization specialization) {
  const size_t nodes = std::max<size_t>(specialization.executable->graph().id_limit(), 1);
  // A device takes far longer to compile one again.
  const size_t most = backend_.as_device()
                          ? kKeptSpecializations
                          : std::clamp(kKeptNodes / nodes, kFewestSpecializations, kKeptSpecializations);
  while (specializations_.size() >= most) specializations_.pop_back();
  return specializations_.emplace_front(std::move(specialization));
}

CompiledFunction::Family CompiledFunction::generalize(ShapePattern pattern, const std::vector<Facts>& arguments,
                                                      const Specialization& own) const {
  Family family{std::move(pattern)};
  try {
    Assumptions assumptions{.are_checked = true, .hints = own.choices};
    Lowered lowered = lower_for(family.pattern.generalize(arguments), assumptions);
    family.constants = std::move(lowered.constants);
    Guards guards(*lowered.graph, assumptions, arguments);
    auto compiled = std::make_unique<ShapeFamily>(*lowered.graph, std::move(guards), backend(), options_.memory_budget);
    const std::optional<Guards::Sizes> sizes = compiled->guards().check(arguments);
    if (sizes && !sizes->chooses_otherwise && is_as_good(*compiled->specialize(arguments, *sizes), *own.executable))
      family.compiled = std::move(compiled);
  } catch (const Error&) {
    // Some op needs its sizes, so each shape is lowered for itself.
  }
  return family;
}

BoundExecutable CompiledFunction::from_family(const Family& family, const std::vector<Facts>& arguments,
                                              const Guards::Sizes& sizes, int threads, bool may_be_generic) {
  Specialization result{{}, threads, family.constants};
  for (const Facts& each : arguments)
    result.arguments.push_back({each.type.dtype, each.type.static_shape(), each.known});
  try {
    if (may_be_generic && !history_.is_recurring()) {
      if (BoundExecutable generic = family.compiled->generic(sizes); generic.executable) return generic;
    }
    result.executable = family.compiled->specialize(arguments, sizes);
  } catch (const Error&) {
    // Lowering for these shapes has the usual words for it.
    return {};
  }
  return {keep(std::move(result)).executable};
}

BoundExecutable CompiledFunction::from_any_family(const std::vector<Datum>& arguments, int threads,
                                                  bool may_be_generic) {
  const auto is_list = [](const Datum& argument) { return argument.list != nullptr; };
  // A device takes far longer to compile than lowering does.
  if (backend_.as_device() || baking_ != Baking::nothing || std::ranges::any_of(arguments, is_list)) return {};
  const CallShapes& call = history_.note({arguments, threads});
  if (!is_large_) return {};
  std::erase_if(families_, [](const Family& family) { return is_stale(family.constants); });
  const std::vector<Facts> facts = family_facts(arguments);
  std::optional<ShapePattern> pattern = history_.pattern();
  for (auto family = families_.begin(); family != families_.end(); ++family) {
    // Nothing is gained by narrowing one that has a generic program.
    const bool is_generic = family->compiled && family->compiled->has_generic();
    if (is_generic ? !family->pattern.covers(call) : family->pattern != pattern) continue;
    const std::optional<Guards::Sizes> sizes =
        family->compiled ? family->compiled->guards().check(facts) : std::nullopt;
    if (!sizes) return {};
    if (sizes->chooses_otherwise) continue;
    families_.splice(families_.begin(), families_, family);
    return from_family(*family, facts, *sizes, threads, may_be_generic);
  }
  if (!pattern) return {};
  const Specialization& own = keep(specialize_with_baking(arguments, threads));
  Family family = generalize(std::move(*pattern), facts, own);
  if (families_.size() == kKeptFamilies) families_.pop_back();
  // A useless one must not hide those that made other choices.
  families_.insert(family.compiled ? families_.begin() : families_.end(), std::move(family));
  return {own.executable};
}

BoundExecutable CompiledFunction::executable_for(const std::vector<Datum>& arguments, int threads,
                                                 bool may_be_generic) {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find_if(
      specializations_, [&](const Specialization& each) { return each.fits(arguments, inputs_, threads); });
  if (found != specializations_.end() && !is_stale(found->constants)) {
    specializations_.splice(specializations_.begin(), specializations_, found);
    return {found->executable};
  }
  if (found != specializations_.end()) specializations_.erase(found);
  if (BoundExecutable bound = from_any_family(arguments, threads, may_be_generic); bound.executable) return bound;
  return {keep(specialize_with_baking(arguments, threads)).executable};
}

std::vector<Datum> CompiledFunction::run(Executable& executable, const std::vector<Datum>& arguments,
                                         const KeySource& draw_key, Timings* timings) const {
  const Pool::Scope pooled(pool_.get(), options_.memory_budget.has_value());
  try {
    return executable.run(arguments, draw_key, timings);
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::memory || !pooled.has_slack()) throw;
  }
  if (timings) timings->clear();
  const Pool::Scope exact(nullptr);
  return executable.run(arguments, draw_key, timings);
}

std::vector<Datum> CompiledFunction::conform_all(const std::vector<ArrayOrSequence>& arguments) const {
  if (arguments.size() != inputs_.size())
    fail("the function takes {} arguments, but got {}", inputs_.size(), arguments.size());
  std::vector<Datum> converted;
  converted.reserve(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    converted.push_back(to_datum(arguments[i], inputs_[i].type, inputs_[i].container, inputs_[i].description));
  }
  return converted;
}

template <class Work>
std::shared_ptr<Executable> CompiledFunction::with_executable(std::vector<Datum> arguments, const KeySource& draw_key,
                                                              Work work) {
  const int threads = get_threads();
  const cpu::ThreadScope scope(threads);
  // A run that fails changes nothing, so it can be tried again.
  std::optional<int64_t> key;
  const KeySource same_key = [&] { return key ? *key : key.emplace(draw_key()); };
  auto [executable, sizes, is_generic] = executable_for(arguments, threads, true);
  for (Array& size : sizes) arguments.push_back({std::move(size)});
  try {
    work(*executable, arguments, same_key);
  } catch (const Error&) {
    if (!is_generic) throw;
    // The program for these very shapes has the usual words for it.
    arguments.resize(inputs_.size());
    executable = executable_for(arguments, threads).executable;
    work(*executable, arguments, same_key);
  }
  return executable;
}

std::vector<ArrayOrSequence> CompiledFunction::to_results(std::vector<Datum> computed, const Executable& executable,
                                                          bool stays_on_device) const {
  const DeviceBackend* const device = backend_.as_device();
  std::vector<ArrayOrSequence> results(fetched_.size());
  for (size_t i = 0, next = 0; i < results.size(); ++i) {
    if (!fetched_[i]) continue;
    if (Array& array = computed[next].array; stays_on_device && array) {
      device->unshare(array);
      array = device->upload(array);
    } else if (array.is_on_device()) {
      array = array.clone();
    }
    results[i] = from_datum(std::move(computed[next]), executable.graph().results()[next]->type(), *fetched_[i]);
    ++next;
  }
  return results;
}

std::vector<ArrayOrSequence> CompiledFunction::call(const std::vector<ArrayOrSequence>& arguments,
                                                    const KeySource& draw_key) {
  std::vector<Datum> computed;
  const auto executable = with_executable(conform_all(arguments), draw_key, [&](Executable& program, auto&... given) {
    computed = run(program, given...);
  });
  const DeviceBackend* const device = backend_.as_device();
  const bool stays_on_device =
      device && std::ranges::any_of(arguments, [&](const ArrayOrSequence& argument) {
        return std::holds_alternative<Array>(argument) && device->holds(std::get<Array>(argument));
      });
  return to_results(std::move(computed), *executable, stays_on_device);
}

Suspended CompiledFunction::start(const std::vector<ArrayOrSequence>& arguments, const KeySource& draw_key) {
  const Pool::Scope pooled(pool_.get());
  Suspended suspended;
  Continuation rest;
  const auto executable = with_executable(conform_all(arguments), draw_key, [&](Executable& program, auto&... given) {
    for (Datum& value : program.start(given..., rest)) suspended.values.push_back(std::move(value.array));
  });
  Types types;
  for (const Array& value : suspended.values) types.push_back(Type::of(value));
  suspended.resume = [self = shared_from_this(), executable, rest, types,
                      threads = get_threads()](const std::vector<Array>& replies) {
    if (replies.size() != types.size()) fail("the run waits for {} replies, but got {}", types.size(), replies.size());
    const cpu::ThreadScope scope(threads);
    const Pool::Scope resumed(self->pool_.get());
    std::vector<Array> conformed;
    for (size_t i = 0; i < types.size(); ++i) {
      conformed.push_back(replies[i] ? conform(replies[i], types[i], text("reply {}", i))
                                     : Array::zeros(types[i].dtype, types[i].static_shape()));
    }
    return self->to_results(rest(std::move(conformed), draw_run_key), *executable);
  };
  return suspended;
}

std::vector<Array> CompiledFunction::call(const std::vector<Array>& arguments, const KeySource& draw_key) {
  std::vector<Array> arrays;
  for (ArrayOrSequence& result : call(as_arguments(arguments), draw_key)) {
    Array* array = std::get_if<Array>(&result);
    if (!array) unsupported("result {} is a sequence, which no array can hold; use Function::call", arrays.size());
    arrays.push_back(std::move(*array));
  }
  return arrays;
}

MemoryPlan CompiledFunction::plan(const std::vector<Array>& arguments) {
  const cpu::ThreadScope scope(get_threads());
  const std::vector<Datum> converted = conform_all(as_arguments(arguments));
  return executable_for(converted, cpu::thread_count()).executable->plan(converted);
}

std::vector<OpProfile> CompiledFunction::profile(const std::vector<Array>& arguments) {
  const std::vector<Datum> converted = conform_all(as_arguments(arguments));
  const cpu::ThreadScope scope(get_threads());
  const std::shared_ptr<Executable> executable = executable_for(converted, cpu::thread_count()).executable;
  Timings timings;
  run(*executable, converted, draw_run_key, &timings);
  std::vector<OpProfile> profile;
  for (const auto& [node, timing] : timings) {
    const std::string result = node->output_count() > 0 ? to_string(node->output()->type()) : "";
    profile.push_back({node->op, node->describe(), result, timing.calls, timing.seconds, timing.flops});
  }
  std::ranges::sort(profile, std::greater(), &OpProfile::seconds);
  return profile;
}

MemoryPlan Function::plan(const std::vector<Array>& arguments) const { return impl_->plan(arguments); }
std::vector<OpProfile> Function::profile(const std::vector<Array>& arguments) const {
  return impl_->profile(arguments);
}

std::vector<Array> Function::operator()(const std::vector<Array>& arguments) const {
  return impl_->call(arguments, draw_run_key);
}

std::vector<Array> Function::operator()(const std::vector<Array>& arguments, uint64_t seed) const {
  return impl_->call(arguments, keys_from(seed));
}

std::vector<ArrayOrSequence> Function::call(const std::vector<ArrayOrSequence>& arguments,
                                            std::optional<uint64_t> seed) const {
  return impl_->call(arguments, keys_from(seed));
}

std::vector<ArrayOrSequence> Function::call_seeded_by(const std::function<uint64_t()>& draw_seed,
                                                      const std::vector<ArrayOrSequence>& arguments) const {
  return impl_->call(arguments, draw_seed);
}

Suspended Function::start(const std::function<uint64_t()>& draw_seed,
                          const std::vector<ArrayOrSequence>& arguments) const {
  return impl_->start(arguments, draw_seed ? KeySource(draw_seed) : draw_run_key);
}

}  // namespace regraft
