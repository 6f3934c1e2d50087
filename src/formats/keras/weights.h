#pragma once

#include <unordered_map>

#include "formats/keras/hdf5_file.h"
#include "formats/keras/model.h"

// Neither container stores a weight under a name that can be relied on. Both readers throw unless each layer has
// exactly the weights that its class and options call for.
namespace regraft::keras {

/// For a .keras archive, whose paths spell out classes and positions: `layers/dense_1/vars/0`.
void read_weights_by_path(Model& model, const Hdf5File& file);

/// For an archive too. A lookup that was adapted gets the option `vocabulary`.
void read_vocabularies(Model& model, const std::function<std::optional<std::string>(const std::string&)>& read_member);

/// For a .h5 file, which has one list for each outermost layer.
void read_weights_in_order(Model& model, const Hdf5File& file);

/// Lets go of the values, once a graph has them.
void keep_only_shapes(Model& model);

/// A dataset's path, without what differs between releases.
std::string plain_path(std::string path);

// The attributes by which a weight's leaf remembers where the containers keep it.

inline constexpr const char* kPathAttribute = "keras_path";
/// A second path, which holds the same.
inline constexpr const char* kCopyAttribute = "keras_copy";
/// The names of the outermost layers that list it.
inline constexpr const char* kLayersAttribute = "keras_layers";
/// Two numbers for each of them: its position among the layers that have weights, and the weight's in its list.
inline constexpr const char* kPositionsAttribute = "keras_positions";

std::unordered_map<const Weight*, Attributes> places_of(const Model& model);

}  // namespace regraft::keras
