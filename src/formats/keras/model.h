#pragma once

#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "formats/keras/lower/table.h"

// What a file says of a model, whichever Keras wrote it and in whichever container.
namespace regraft::keras {

struct Layer;

/// One output of one call of a member of the same model.
struct Source {
  std::string member;
  int64_t call = 0;
  int64_t output = 0;
};

/// A tensor that a layer is called with, or that a model takes or gives.
struct Argument {
  /// The parameter, which is "x" for the first. The items of a list or a dict share one.
  std::string slot;
  /// Its key, if it is an item of a dict.
  std::string key;
  /// A list of tensors may also hold nulls and numbers.
  std::variant<std::monostate, Source, Array> value;
};

struct Invocation {
  std::vector<Argument> arguments;
  /// The arguments that hold no tensor.
  Attributes attrs;
};

/// A layer's place in a model.
struct Member {
  std::string name;
  /// Several models may share it.
  std::shared_ptr<Layer> layer;
  std::vector<Invocation> calls;
};

struct Layer {
  enum class Kind : uint8_t {
    input,
    plain,
    /// A call of keras.ops or of TensorFlow.
    function,
    /// TimeDistributed, with one member.
    wrapper,
    model,
  };

  Kind kind = Kind::plain;
  /// The class.
  std::string op;
  const Lowering* lowering = nullptr;
  Attributes attrs;
  bool trainable = true;
  /// Its own, in the order in which Keras makes them.
  std::vector<Weight> weights;
  /// The layer that has their values, if the file describes one layer twice.
  const Layer* twin = nullptr;

  std::vector<Member> members;
  std::vector<Argument> inputs;
  std::vector<Argument> outputs;
  /// How many levels of members lie below it.
  size_t depth = 0;
};

struct Model {
  Version version;
  std::shared_ptr<Layer> root;

  // For writing it again.
  std::string description = {};
  std::string release = {};
  /// By their paths in an archive.
  std::map<std::string, Shape> weight_shapes = {};
  /// The members of the archive that hold vocabularies.
  std::map<std::string, std::string> assets = {};
};

/// From config.json, without the values of the weights. The error for layers that regraft lacks lists them all.
Model parse_model(const std::string& json, Version version);

/// The release of Keras that metadata.json names.
std::string release_in(const std::string& json);

}  // namespace regraft::keras
