#include "keras/build.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <utility>

#include "array/fail.h"
#include "array/limits.h"
#include "graph/emit.h"
#include "keras/dialect.h"
#include "keras/lower/table.h"

namespace regraft::keras {
namespace {

struct Masked {
  Tensor tensor;
  Tensor mask;
};

/// Shared, since a layer may take the mask off its argument for all later readers.
using Value = std::shared_ptr<Masked>;
using Values = std::vector<Value>;

Value value_of(Tensor tensor, Tensor mask = {}) { return std::make_shared<Masked>(Masked{tensor, mask}); }

/// A call whose arguments are in the graph.
struct Site {
  struct Operand {
    std::string slot;
    std::string key;
    Value value;
  };

  std::string name;
  std::vector<Operand> operands;
  Attributes attrs = {};
  /// False inside a frozen model.
  bool trainable = true;
  /// How many outputs are read. Only this tells how many some functions have.
  size_t outputs_read = 1;
  /// Whether masks were passed as arguments.
  bool has_given_masks = false;
};

std::string mask_slot(const std::string& slot) { return slot == "x" ? "mask" : slot + "_mask"; }

/// Moves masks that are passed as arguments onto the tensors that they are for.
void attach_given_masks(Site& site) {
  std::vector<Site::Operand> given = site.operands;
  std::vector<Site::Operand> kept;
  for (Site::Operand& operand : site.operands) {
    const auto mask = std::ranges::find(given, mask_slot(operand.slot), &Site::Operand::slot);
    if (mask != given.end()) {
      if (mask->value->tensor) operand.value = value_of(operand.value->tensor, mask->value->tensor);
      site.has_given_masks = true;
      given.erase(mask);
    }
    if (operand.slot != "mask" && operand.slot != "value_mask" && operand.slot != "key_mask") kept.push_back(operand);
  }
  site.operands = std::move(kept);
}

class Builder {
 public:
  Builder(const std::string& file, Version version, ir::Graph& graph)
      : dialect_(std::make_shared<KerasDialect>(file, version)), graph_(graph) {}

  void build_root(const Layer& model) {
    Site site{.trainable = model.trainable};
    for (const Argument& input : model.inputs) {
      const auto member = std::ranges::find(model.members, source_of(input).member, &Member::name);
      if (member == model.members.end()) fail("its input {} is not among its layers", quote(source_of(input).member));
      const Tensor tensor = add_input(*member);
      declare(graph_.inputs, input, tensor);
      site.operands.push_back({"x", "", value_of(tensor)});
    }
    Values outputs = Scope(*this, model, site).run();
    for (size_t i = 0; i < outputs.size(); ++i) declare(graph_.outputs, model.outputs[i], outputs[i]->tensor);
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
        progress_of(source_of(input)) = {true, {value}};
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

  /// A call within a model or a wrapper, whose mode it shares unless it has its own.
  static Site inside(const Site& outer, const std::string& name, Attributes attrs = {}) {
    if (const auto mode = outer.attrs.find("training"); mode != outer.attrs.end()) attrs.insert(*mode);
    return {outer.name.empty() ? name : outer.name + "/" + name, {}, std::move(attrs), outer.trainable};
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

  /// They are named after the layer's first call.
  const Tensors& weights_of(const Layer& layer, const Site& site) {
    if (layer.twin) return weights_of(*layer.twin, site);
    const auto [entry, is_new] = weights_.try_emplace(&layer);
    for (size_t i = 0; is_new && i < layer.weights.size(); ++i) {
      const Weight& weight = layer.weights[i];
      const ir::Role role = site.trainable && weight.trainable ? ir::Role::weight : ir::Role::state;
      entry->second.push_back(add_stored(site.name + "/" + weight.name, weight.value, role));
    }
    return entry->second;
  }

  Values call(const Member& member, Site site) {
    const Layer& layer = *member.layer;
    check_node_count(++work_ + static_cast<int64_t>(graph_.id_limit()));
    site.trainable &= layer.trainable;
    if (layer.kind != Layer::Kind::function) attach_given_masks(site);
    if (layer.kind == Layer::Kind::input) fail("the input {} is called like a layer", quote(member.name));
    if (layer.kind == Layer::Kind::wrapper) return call_on_each_step(layer.members[0], site);
    if (layer.kind != Layer::Kind::model) return add_node(layer, site);
    work_ += std::ssize(layer.members);
    Values outputs = Scope(*this, layer, site).run();
    if (!outputs.empty()) graph_.add_alias(site.name, outputs[0]->tensor);
    return outputs;
  }

  /// The steps join the batch for the call, and are then taken apart again.
  Values call_on_each_step(const Member& member, const Site& site) {
    if (site.operands.empty()) fail("the layer {} is given no tensor", quote(site.name));
    const auto apply = [&](const char* op, const Site& at) {
      return add_node({.op = op, .lowering = find_layer(op)}, at)[0];
    };
    Site inner = inside(site, member.name);
    for (const Site::Operand& operand : site.operands)
      inner.operands.push_back({"x", operand.key, apply("MergeSteps", {site.name + "/steps", {operand}})});
    Values outputs = call(member, inner);
    for (Value& output : outputs)
      output = apply("TimeDistributed", {site.name, {{"x", "", output}, {"steps", "", site.operands[0].value}}});
    return outputs;
  }

  Values add_node(const Layer& layer, const Site& site) {
    const Lowering& row = *layer.lowering;
    const bool is_function = layer.kind == Layer::Kind::function;
    ir::Operation operation{.op = layer.op, .dialect = dialect_, .attrs = site.attrs};
    operation.attrs.insert(layer.attrs.begin(), layer.attrs.end());
    if (!site.trainable && !is_function) operation.attrs["trainable"] = false;
    const Config config(layer.op, operation.attrs, dialect_->version());
    const Masks masks = masks_at(site);
    const MaskFlow flow = row.masks ? row.masks(config, masks) : MaskFlow{};

    Signature signature{&row, is_function, {}};
    Tensors inputs;
    const auto add = [&](const std::string& slot, Tensor tensor) {
      signature.slots.push_back(slot);
      inputs.push_back(tensor);
    };
    for (const auto& [slot, key, value] : site.operands) {
      if (slot == "x") add(slot, value->tensor);
    }
    for (size_t i = 0; i < layer.weights.size(); ++i) add(layer.weights[i].name, weights_of(layer, site)[i]);
    for (const auto& [slot, key, value] : site.operands) {
      if (slot == "x") continue;
      if (!row.has_option(slot))
        unsupported("layer {} ({}): the argument {} is not supported", quote(site.name), layer.op, quote(slot));
      add(slot, value->tensor);
    }
    for (const auto& [slot, key, value] : site.operands) {
      if (flow.is_read && masks.any) add(mask_slot(slot), value->mask);
    }

    const size_t count = std::max(row.outputs ? row.outputs(config) : 1, is_function ? site.outputs_read : 1);
    operation.extra = std::make_shared<Signature>(std::move(signature));
    ir::Node& node = graph_.add(std::move(operation), inputs, count);
    graph_.name_after(node, site.name);
    Values outputs;
    for (size_t i = 0; i < count; ++i)
      outputs.push_back(value_of(node.output(i), i < flow.passed_to ? first_mask(site) : Tensor()));
    if (flow.is_made) graph_.set_name(outputs[0]->mask = node.add_output(), graph_.unique_name(node.name() + "/mask"));
    for (size_t i = 0; flow.is_taken && i < site.operands.size(); ++i) site.operands[i].value->mask = {};
    return outputs;
  }

  static Tensor first_mask(const Site& site) {
    const auto first = std::ranges::find(site.operands, "x", &Site::Operand::slot);
    return first == site.operands.end() ? Tensor() : first->value->mask;
  }

  static Masks masks_at(const Site& site) {
    const auto is_masked = [](const Site::Operand& operand) { return static_cast<bool>(operand.value->mask); };
    return {.any = std::ranges::any_of(site.operands, is_masked),
            .all = std::ranges::all_of(site.operands, is_masked),
            .are_given = site.has_given_masks,
            .tensor_count = site.operands.size()};
  }

  std::shared_ptr<const KerasDialect> dialect_;
  ir::Graph& graph_;
  std::unordered_map<const Layer*, Tensors> weights_;
  /// Counts what is not a node, so that nested models cannot unfold without end.
  int64_t work_ = 0;
};

}  // namespace

void build(const Model& model, const std::string& file, ir::Graph& graph) {
  Builder(file, model.version, graph).build_root(*model.root);
}

}  // namespace regraft::keras
