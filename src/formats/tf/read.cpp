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

bool sniff(const ModelSource& source) { return looks_like_model(source); }

void read(const ModelSource& source, const LoadOptions& options, const Services& services, ir::Graph& graph) {
  const auto file = std::make_shared<ModelFile>(parse_model(source, options.tags));
  const auto dialect = std::make_shared<TfDialect>(source.path, file);
  import_graph(file->meta_graph, dialect, graph);
  restore_variables(*file, options.checkpoint, graph);
  const Objects objects(*file, graph);
  restore_through_copies(*file, objects, graph);
  run_init_op(*file, graph, services.run);
  if (!call_saved_function(*file, objects, options.signature, dialect, graph))
    file->signature = declare_interface(*file->meta_graph, options.signature, graph);
  if (objects.count() > 0)
    file->training = std::make_shared<TrainingRecord>(read_training_record(*file, objects, graph, services.read_layer));
  name_variables(*file, objects, graph);
  find_frozen_weights(graph);
  file->interface = describe_interface(graph);
}

}  // namespace regraft::tf
