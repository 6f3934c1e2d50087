#include "formats/tf/read.h"

#include "formats/tf/dialect.h"
#include "formats/tf/import.h"
#include "formats/tf/init_op.h"
#include "formats/tf/interface.h"
#include "formats/tf/model_file.h"
#include "formats/tf/traces.h"
#include "formats/tf/trainable.h"
#include "formats/tf/variables.h"

namespace regraft::tf {

bool recognizes(const std::string& path) { return looks_like_model(path); }

void read(const std::string& path, const LoadOptions& options, const Services& services, ir::Graph& graph) {
  try {
    const auto file = std::make_shared<ModelFile>(parse_model(path, options.tags));
    const auto dialect = std::make_shared<TfDialect>(path, file);
    import_graph(file->meta_graph, dialect, graph);
    restore_variables(*file, options.checkpoint, graph);
    const Objects objects(*file, graph);
    restore_through_copies(*file, objects, graph);
    run_init_op(*file, graph, services.run);
    if (!call_saved_function(*file, objects, options.signature, dialect, graph))
      file->signature = declare_interface(*file->meta_graph, options.signature, graph);
    if (objects.count() > 0)
      file->training =
          std::make_shared<TrainingRecord>(read_training_record(*file, objects, graph, services.read_layer));
    name_variables(*file, objects, graph);
    find_frozen_weights(graph);
    file->interface = describe_interface(graph);
  } catch (const Error& error) {
    throw error.within(path);
  }
}

}  // namespace regraft::tf
