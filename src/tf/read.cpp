#include "tf/read.h"

#include "tf/dialect.h"
#include "tf/import.h"
#include "tf/interface.h"
#include "tf/model_file.h"
#include "tf/trainable.h"
#include "tf/variables.h"

namespace regraft::tf {

bool recognizes(const std::string& path) { return looks_like_model(path); }

void read(const std::string& path, const LoadOptions& options, ir::Graph& graph) {
  try {
    const auto file = std::make_shared<ModelFile>(parse_model(path, options.tags));
    import_graph(file->meta_graph, std::make_shared<TfDialect>(path, file), graph);
    file->signature = declare_interface(*file->meta_graph, options.signature, graph);
    restore_variables(*file, options.checkpoint, graph);
    find_frozen_weights(graph);
    file->interface = describe_interface(graph);
  } catch (const Error& error) {
    throw error.within(path);
  }
}

}  // namespace regraft::tf
