#include "formats/keras/build.h"

#include <algorithm>
#include <map>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/limits.h"
#include "formats/keras/dialect.h"
#include "formats/keras/lower/table.h"
#include "formats/keras/model.h"
#include "formats/keras/site.h"
#include "formats/keras/weights.h"
#include "ir/emit.h"
#include "regraft/message.h"

namespace regraft::keras {
namespace {

struct Vertex {
  const Member* member;
  int64_t call;
  std::vector<Vertex*> parents = {};
  bool is_visited = false;
  /// The length of the longest way to an output.
  std::optional<int64_t> depth = {};
};

/// Each after its parents.
std::vector<Vertex*> depth_first(Vertex& root) {
  std::vector<Vertex*> finished;
  for (std::vector<std::pair<Vertex*, size_t>> path{{&root, 0}}; !path.empty();) {
    Vertex* vertex = path.back().first;
    if (const size_t next = path.back().second++; next == vertex->parents.size()) {
      path.pop_back();
      if (vertex != &root) finished.push_back(vertex);
    } else if (!std::exchange(vertex->parents[next]->is_visited, true)) {
      path.emplace_back(vertex->parents[next], 0);
    }
  }
  return finished;
}

/// The calls that a model's outputs need, in the order in which Keras makes them. That shows in the results, since a
/// call can take the mask off its argument, set the mode of later calls, or move statistics.
std::vector<Source> order_of_calls(const Layer& model) {
  std::map<std::pair<std::string, int64_t>, Vertex> vertices;
  for (const Member& member : model.members) {
    for (int64_t i = 0; i < std::ssize(member.calls); ++i) vertices.insert({{member.name, i}, {&member, i}});
  }
  const auto link = [&](Vertex& vertex, const std::vector<Argument>& arguments) {
    for (const Argument& argument : arguments) {
      const auto* source = std::get_if<Source>(&argument.value);
      const auto parent = source ? vertices.find({source->member, source->call}) : vertices.end();
      if (parent != vertices.end()) vertex.parents.push_back(&parent->second);
    }
  };
  for (auto& [key, vertex] : vertices) link(vertex, vertex.member->calls[vertex.call].arguments);
  Vertex outputs{nullptr, 0};
  link(outputs, model.outputs);

  // The deepest call comes first, and of equally deep ones the first to be given a depth. No call of a layer is
  // shallower than a later one.
  std::vector<Vertex*> order;
  const auto deepen = [&](Vertex* vertex, int64_t depth) {
    if (!vertex->depth) order.push_back(vertex);
    vertex->depth = std::max(vertex->depth.value_or(0), depth);
    return *vertex->depth;
  };
  std::map<const Member*, int64_t> depths;
  const std::vector<Vertex*> finished = depth_first(outputs);
  for (auto vertex = finished.rbegin(); vertex != finished.rend(); ++vertex) {
    int64_t& depth = depths[(*vertex)->member];
    depth = deepen(*vertex, depth);
    for (Vertex* parent : (*vertex)->parents) deepen(parent, depth + 1);
  }
  std::ranges::stable_sort(order, std::greater(), &Vertex::depth);
  std::vector<Source> calls;
  calls.reserve(order.size());
  for (const Vertex* vertex : order) calls.push_back({vertex->member->name, vertex->call});
  return calls;
}

class Builder {
 public:
  Builder(const std::string& file, const std::shared_ptr<const Model>& model, ir::Graph& graph)
      : dialect_(std::make_shared<KerasDialect>(file, model->version, model)),
        graph_(graph),
        places_(places_of(*model)) {}

  void build_root(const Layer& model) {
    Site site{.trainable = model.trainable};
    for (const Argument& input : model.inputs) {
      const auto member = std::ranges::find(model.members, source_of(input).member, &Member::name);
      if (member == model.members.end()) fail("its input {} is not among its layers", quote(source_of(input).member));
      const Tensor tensor = add_input(*member);
      declare(graph_.inputs, input, tensor);
      site.operands.push_back({"x", "", value_of(tensor)});
    }
    add_weights(model, "", model.trainable);
    const Values outputs = Scope(*this, model, site).run();
    for (size_t i = 0; i < outputs.size(); ++i) {
      declare(graph_.outputs, model.outputs[i], outputs[i]->tensor);
      if (!outputs[i]->mask) forget_mask(outputs[i]->tensor);
    }
  }

 private:
  /// One call of a model.
  class Scope {
   public:
    Scope(Builder& builder, const Layer& model, const Site& site) : builder_(builder), model_(model), site_(site) {
      for (const Member& member : model.members) {
        const size_t calls = member.layer->kind == Layer::Kind::input ? 1 : member.calls.size();
        if (!states_.emplace(member.name, State{&member, std::vector<Progress>(calls)}).second)
          fail("two layers are named {}", quote(member.name));
      }
      for (const Member& member : model.members) {
        for (const Invocation& call : member.calls) note_reads(call.arguments);
      }
      note_reads(model.outputs);
      bind_inputs();
    }

    Values run() {
      for (const Source& call : order_of_calls(model_)) compute(call);
      for (const Member& member : model_.members) {
        for (size_t i = 0; i < member.calls.size(); ++i) compute({member.name, static_cast<int64_t>(i)});
      }
      Values outputs;
      for (const Argument& output : model_.outputs) outputs.push_back(look_up(source_of(output)));
      return outputs;
    }

   private:
    struct Progress {
      bool is_started = false;
      Values outputs;
      size_t outputs_read = 1;
    };

    struct State {
      const Member* member;
      std::vector<Progress> calls;
    };

    Progress& progress_of(const Source& source) {
      const auto state = states_.find(source.member);
      if (state == states_.end() || source.call < 0 || source.call >= std::ssize(state->second.calls))
        fail("it reads call {} of the layer {}, which is not in the file", source.call, quote(source.member));
      return state->second.calls[source.call];
    }

    Value look_up(const Source& source) {
      const Values& outputs = progress_of(source).outputs;
      if (source.output < 0 || source.output >= std::ssize(outputs))
        fail("it reads output {} of the layer {}, which has {}", source.output, quote(source.member), outputs.size());
      return outputs[source.output];
    }

    void note_reads(const std::vector<Argument>& arguments) {
      constexpr int64_t kMostOutputs = 1 << 16;
      for (const Argument& argument : arguments) {
        const auto* source = std::get_if<Source>(&argument.value);
        if (!source || source->output < 0 || source->output >= kMostOutputs) continue;
        size_t& count = progress_of(*source).outputs_read;
        count = std::max<size_t>(count, source->output + 1);
      }
    }

    /// A dict is matched by its keys or by the names of the inputs, and anything else by position.
    void bind_inputs() {
      const std::vector<Site::Operand>& given = site_.operands;
      if (given.size() < model_.inputs.size() || (given.size() > model_.inputs.size() && given[0].key.empty()))
        fail("the model {} has {} inputs, but is given {}", quote(site_.name), model_.inputs.size(), given.size());
      for (size_t i = 0; i < model_.inputs.size(); ++i) {
        const Argument& input = model_.inputs[i];
        const std::string& key = input.key.empty() ? source_of(input).member : input.key;
        const auto named = key.empty() ? given.end() : std::ranges::find(given, key, &Site::Operand::key);
        const Value value = named == given.end() ? given[i].value : named->value;
        if (!value->tensor) unsupported("the model {} is given None for an input", quote(site_.name));
        Progress& progress = progress_of(source_of(input));
        const Member& member = *states_.at(source_of(input).member).member;
        progress = {true, {site_.name.empty() ? value : builder_.enter(member, site_, value)}};
      }
    }

    /// Without recursion, since a file may list a long chain backwards.
    void compute(const Source& wanted) {
      for (std::vector<Source> pending{wanted}; !pending.empty();) {
        const Source source = pending.back();
        Progress& progress = progress_of(source);
        const Member& member = *states_.at(source.member).member;
        if (!progress.outputs.empty()) {
          pending.pop_back();
        } else if (member.layer->kind == Layer::Kind::input) {
          fail("the input {} is read, but is not one of its model's", quote(member.name));
        } else if (std::exchange(progress.is_started, true)) {
          progress.outputs = builder_.call(member, site_of(member, source.call));
          if (progress.outputs.empty() || (progress.outputs.size() > 1 && model_.op == "Sequential"))
            unsupported("the layer {} has {} outputs", quote(member.name), progress.outputs.size());
        } else {
          for (const Argument& argument : member.calls[source.call].arguments) {
            const auto* needed = std::get_if<Source>(&argument.value);
            if (!needed || !progress_of(*needed).outputs.empty()) continue;
            if (progress_of(*needed).is_started) fail("the layer {} depends on itself", quote(member.name));
            pending.push_back(*needed);
          }
        }
      }
    }

    Site site_of(const Member& member, int64_t index) {
      const Invocation& call = member.calls[index];
      Site site = inside(site_, index == 0 ? member.name : text("{}/call_{}", member.name, index + 1), call.attrs);
      site.outputs_read = progress_of({member.name, index}).outputs_read;
      for (const auto& [slot, key, value] : call.arguments) {
        const auto* source = std::get_if<Source>(&value);
        const auto* number = std::get_if<Array>(&value);
        site.operands.push_back(
            {slot, key,
             source ? look_up(*source) : value_of(number ? builder_.add_constant(site, slot, *number) : Tensor())});
      }
      return site;
    }

    Builder& builder_;
    const Layer& model_;
    const Site& site_;
    std::map<std::string, State> states_;
  };

  static const Source& source_of(const Argument& argument) {
    if (const auto* source = std::get_if<Source>(&argument.value)) return *source;
    fail("a model's inputs and outputs must be tensors");
  }

  /// For an output that attention has taken the mask off, so that a loss finds none.
  static void forget_mask(Tensor output) {
    ir::Node& node = output->producer();
    if (node.role != ir::Role::computed || output->index() > 0) return;
    Signature signature = signature_of(node);
    signature.masked_count = 0;
    node.extra = std::make_shared<Signature>(std::move(signature));
  }

  /// In Keras 3 a layer within a frozen model may be thawed by itself.
  bool allows_training(const Layer& layer) const {
    return layer.trainable || (dialect_->version().major == 3 && !layer.members.empty());
  }

  static void declare(ir::NamedTensors& interface, const Argument& argument, Tensor tensor) {
    const std::string& base = argument.key.empty() ? source_of(argument).member : argument.key;
    std::string name = base;
    for (int i = 1; std::ranges::count(interface, name, &ir::NamedTensors::value_type::first) > 0; ++i)
      name = text("{}_{}", base, i);
    interface.emplace_back(name, tensor);
  }

  Tensor add_input(const Member& member) {
    const Config config(member.layer->op, member.layer->attrs, dialect_->version());
    if (config.flag("sparse") || config.flag("ragged"))
      unsupported("the input {} is sparse or ragged, and regraft takes only dense ones", quote(member.name));
    ir::Node& node = graph_.add(
        {.op = "InputLayer", .dialect = dialect_, .attrs = member.layer->attrs, .role = ir::Role::input}, {}, 1);
    graph_.name_after(node, member.name);
    Type& type = node.output()->declared;
    type.dtype = dtype_of_policy(config.word("dtype", "float32"));
    if (const std::string_view shape = config.whichever({"batch_shape", "batch_input_shape"}); config.has(shape)) {
      type.shape.emplace();
      for (const int64_t size : config.integers(shape)) type.shape->push_back(size < 0 ? Dim::unknown() : size);
    }
    return node.output();
  }

  Tensor add_stored(const std::string& name, const Array& value, ir::Role role) {
    const OpDef& def = role == ir::Role::constant ? constant_op : variable_op;
    ir::Node& node = graph_.add(
        {.op = std::string(def.name), .def = &def, .role = role, .cell = std::make_shared<Cell>(value)}, {}, 1);
    graph_.name_after(node, name);
    return node.output();
  }

  Tensor add_constant(const Site& site, const std::string& slot, const Array& value) {
    return add_stored(site.name + "/" + slot, value.cast(default_dtype(value)), ir::Role::constant);
  }

  /// In the file's order, and named after the first place that a layer has in it.
  void add_weights(const Layer& layer, const std::string& prefix, bool trainable) {
    const Layer& holder = layer.twin ? *layer.twin : layer;
    if (!weights_.try_emplace(&holder).second) return;
    for (const Weight& weight : holder.weights) {
      const ir::Role role = trainable && weight.trainable ? ir::Role::weight : ir::Role::state;
      weights_[&holder].push_back(add_stored(prefix + weight.name, weight.value, role));
      weights_[&holder].back()->producer().attrs = places_[&weight];
    }
    for (const Member& member : layer.members) {
      if (layer.kind == Layer::Kind::wrapper || !member.calls.empty())
        add_weights(*member.layer, prefix + member.name + "/", trainable && allows_training(*member.layer));
    }
  }

  /// One of the nodes that stand for no layer of the file.
  Value add_helper(const char* op, const Site& site) {
    return add_node({.op = op, .lowering = find_layer(op)}, site)[0];
  }

  /// What a nested model makes of a value for one of its inputs.
  Value enter(const Member& input, const Site& model, const Value& value) {
    if (input.name.empty()) return value;
    return add_helper("NestedInput", {model.name + "/" + input.name, {{"x", "", value}}, input.layer->attrs});
  }

  /// From 3.16 on, the mode that one call is given holds for all calls after it.
  void settle_mode(const Layer& layer, Site& site) {
    if (dialect_->version() < Version{3, 16} || layer.kind == Layer::Kind::function) return;
    if (const auto given = site.attrs.find("training"); given != site.attrs.end()) mode_ = given->second;
    if (!layer.lowering) site.attrs.erase("training");
    if (mode_ && layer.lowering && layer.lowering->has_option("training")) site.attrs["training"] = *mode_;
  }

  void settle_mask(Masked& value, const std::string& reader) {
    if (!value.mask || !std::exchange(value.is_for_training, false)) return;
    value.mask =
        add_helper("MaskInTraining", {reader + "/mask_in_training", {{"x", "", value_of(value.mask)}}})->tensor;
    value.is_own = false;
  }

  Values call(const Member& member, Site site) {
    const Layer& layer = *member.layer;
    check_node_count(++work_ + static_cast<int64_t>(graph_.id_limit()));
    site.trainable &= allows_training(layer);
    settle_mode(layer, site);
    for (const Site::Operand& operand : site.operands) settle_mask(*operand.value, site.name);
    if (layer.kind != Layer::Kind::function) attach_given_masks(site);
    if (layer.kind == Layer::Kind::input) fail("the input {} is called like a layer", quote(member.name));
    if (layer.lowering) return add_node(layer, site);
    for (const Site::Operand& operand : site.operands) {
      if (operand.slot != "x") refuse_argument(layer, site, operand.slot);
    }
    if (layer.kind == Layer::Kind::wrapper) return call_on_each_step(layer, site);
    work_ += std::ssize(layer.members);
    Values outputs = Scope(*this, layer, site).run();
    if (!outputs.empty()) graph_.add_alias(site.name, outputs[0]->tensor);
    return outputs;
  }

  /// The steps join the batch for the call, and are then taken apart again.
  Values call_on_each_step(const Layer& wrapper, const Site& site) {
    if (site.operands.empty()) fail("the layer {} is given no tensor", quote(site.name));
    const Member& member = wrapper.members[0];
    Site inner = inside(site, member.name);
    inner.is_wrapped = dialect_->version().major == 3;
    inner.runs_twice |= !inner.is_wrapped && member.layer->kind == Layer::Kind::model;
    if (inner.is_wrapped && !inner.sequence) inner.sequence = site.operands[0].value->tensor;
    for (const Site::Operand& operand : site.operands)
      inner.operands.push_back({"x", operand.key, add_helper("MergeSteps", {site.name + "/steps", {operand}})});
    Values outputs = call(member, inner);
    for (Value& output : outputs) {
      output = add_helper("TimeDistributed",
                          {site.name, {{"x", "", output}, {"steps", "", site.operands[0].value}}, wrapper.attrs});
    }
    return outputs;
  }

  [[noreturn]] static void refuse_argument(const Layer& layer, const Site& site, const std::string& slot) {
    unsupported("layer {} ({}): a tensor as the argument {} is not supported; write a SavedModel with model.export()",
                quote(site.name), layer.op, quote(slot));
  }

  Values add_node(const Layer& layer, const Site& site) {
    const Lowering& row = *layer.lowering;
    const bool is_function = layer.kind == Layer::Kind::function;
    const Attributes attrs = attrs_at(layer, site);
    const Config config(layer.op, attrs, dialect_->version());
    const Masks masks = masks_at(site);
    const MaskFlow flow = row.masks ? row.masks(config, masks) : MaskFlow{};

    Signature signature{&row, is_function, {}};
    Tensors inputs;
    const auto add = [&](const std::string& slot, Tensor tensor) {
      signature.slots.push_back(slot);
      inputs.push_back(tensor);
    };
    for (const auto& [slot, key, value, original] : site.operands) {
      if (slot == "x") add(slot, value->tensor);
    }
    for (size_t i = 0; i < layer.weights.size(); ++i)
      add(layer.weights[i].name, weights_.at(layer.twin ? layer.twin : &layer)[i]);
    for (const auto& [slot, key, value, original] : site.operands) {
      if (slot == "x") continue;
      if (!row.has_option(slot)) refuse_argument(layer, site, slot);
      add(signature.arguments.emplace_back(slot), value->tensor);
    }
    const auto first = std::ranges::find(site.operands, "x", &Site::Operand::slot);
    const Value x = first == site.operands.end() ? value_of({}) : first->value;
    // A loss can trace a mask back only to the node that computes its tensor.
    const bool reads_masks = masks.any && (flow.is_read || (flow.passed_to > 0 && !x->is_own));
    for (const auto& [slot, key, value, original] : site.operands) {
      if (reads_masks) add(mask_slot(slot), value->mask);
    }
    if (site.sequence && depends_on_batch(layer)) add("sequence", site.sequence);

    signature.result_count = std::max(row.outputs ? row.outputs(config) : 1, is_function ? site.outputs_read : 1);
    if (row.inner_results) signature.inner_results = row.inner_results(config);
    signature.makes_mask = flow.is_made;
    signature.masked_count = flow.is_made ? 1 : x->mask ? flow.passed_to : 0;
    ir::Node& node = graph_.add(
        {.op = layer.op, .dialect = dialect_, .attrs = attrs, .extra = std::make_shared<Signature>(signature)}, inputs,
        signature.result_count + signature.inner_results.size());
    graph_.name_after(node, site.name);
    if (layer.op == "StringLookup" || layer.op == "TextVectorization")
      node.output()->declared = type_of_tokens(config, x->tensor);
    Values outputs;
    for (size_t i = 0; i < signature.result_count; ++i)
      outputs.push_back(value_of(node.output(i), i < flow.passed_to ? x->mask : Tensor()));
    if (flow.is_made) graph_.set_name(outputs[0]->mask = node.add_output(), graph_.unique_name(node.name() + "/mask"));
    if (flow.idle != MaskFlow::Idle::never) {
      x->aliases.emplace_back(outputs[0], flow.idle);
      outputs[0]->aliases.emplace_back(x, flow.idle);
      idle_results_.push_back(outputs[0]);
    }
    if (flow.is_taken) take_masks(site, dtype_of_policy(config.word("dtype", "float32")));
    return outputs;
  }

  /// Such a layer cannot run, but what follows it can once its result is fed.
  static Type type_of_tokens(const Config& config, Tensor words) {
    if (config.flag("invert")) return {DType::string};
    const std::string mode = config.word("output_mode", "int");
    const bool is_text = config.op() == "TextVectorization";
    if (mode == "int" && !is_text) return {DType::int64, words ? words->declared.shape : PartialShape()};
    const char* width = mode == "int"                      ? "output_sequence_length"
                        : config.flag("pad_to_max_tokens") ? "max_tokens"
                                                           : "vocabulary_size";
    const Dims dims{Dim::unknown(), config.integer(width, 0) > 0 ? Dim(config.integer(width)) : Dim::unknown()};
    const DType dtype = mode == "tf_idf" || (mode != "int" && config.is_keras2()) ? DType::float32 : DType::int64;
    return {dtype, mode == "one_hot" ? PartialShape() : dims};
  }

  static Attributes attrs_at(const Layer& layer, const Site& site) {
    Attributes attrs = site.attrs;
    attrs.insert(layer.attrs.begin(), layer.attrs.end());
    if (!site.trainable && layer.kind != Layer::Kind::function) attrs["trainable"] = false;
    for (const char* option : {"activity_regularizer", "l1", "l2"}) {
      if (site.is_wrapped) attrs.erase(option);
    }
    if (site.runs_twice && depends_on_batch(layer)) attrs["runs"] = int64_t{2};
    return attrs;
  }

  /// Whether training shows that the steps of a sequence have joined the layer's batch.
  static bool depends_on_batch(const Layer& layer) {
    return layer.op == "BatchNormalization" || layer.op == "ActivityRegularization" ||
           std::ranges::any_of(layer.attrs,
                               [](const auto& entry) { return entry.first.ends_with("activity_regularizer"); });
  }

  std::shared_ptr<const KerasDialect> dialect_;
  ir::Graph& graph_;
  std::unordered_map<const Weight*, Attributes> places_;
  std::unordered_map<const Layer*, Tensors> weights_;
  /// Kept beyond their scopes, as they link aliases.
  Values idle_results_;
  std::optional<Attribute> mode_;
  /// Counts what is not a node, so that nested models cannot unfold without end.
  int64_t work_ = 0;
};

}  // namespace

void build(const std::shared_ptr<const Model>& model, const std::string& file, ir::Graph& graph) {
  Builder(file, model, graph).build_root(*model->root);
}

}  // namespace regraft::keras
