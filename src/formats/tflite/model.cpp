#include "formats/tflite/model.h"

#include <flatbuffers/flexbuffers.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/limits.h"
#include "formats/tflite/archive.h"
#include "formats/tflite/codes.h"
#include "formats/tflite/schema_generated.h"
#include "regraft/message.h"

namespace regraft::tflite {
namespace {

using flatbuffers::Offset;
using flatbuffers::Table;
using Builder = flatbuffers::FlatBufferBuilder;
using FieldKind = OptionField::Kind;

constexpr uint32_t kSchemaVersion = 3;
constexpr uint8_t kBlockDetails = 2;
constexpr size_t kBufferAlignment = 16;
/// Offsets have 31 bits. This leaves room for the tables.
constexpr size_t kLargestFlatBuffer = (size_t{1} << 31) - (size_t{1} << 26);

template <class... Args>
[[noreturn]] void damaged(std::string_view pattern, const Args&... args) {
  fail(Error::Kind::file, "this TFLite file is damaged: {}", text(pattern, args...));
}

/// Generated tables inherit privately.
const Table& table_of(const void* generated) { return *static_cast<const Table*>(generated); }

flatbuffers::voffset_t slot_offset(size_t slot) {
  return flatbuffers::FieldIndexToOffset(static_cast<flatbuffers::voffset_t>(slot));
}

template <class T>
size_t size_or_zero(const flatbuffers::Vector<T>* list) {
  return list ? list->size() : 0;
}

const fb::Model& verified_root(std::string_view file) {
  // Larger files keep their weights behind the tables.
  const size_t head = std::min<size_t>(file.size(), FLATBUFFERS_MAX_BUFFER_SIZE - 1);
  flatbuffers::Verifier verifier(reinterpret_cast<const uint8_t*>(file.data()), head, 64, head / 4);
  if (!fb::VerifyModelBuffer(verifier)) damaged("its tables are cut short, or point outside it");
  return *fb::GetModel(file.data());
}

class Decoder {
 public:
  explicit Decoder(std::string_view file) : file_(file) {}

  Model run() {
    root_ = &verified_root(file_);
    if (root_->version() != kSchemaVersion)
      unsupported("version {} of TFLite's format is not supported", root_->version());

    model_.buffers = each(root_->buffers(), [&](const fb::Buffer& buffer) {
      return buffer.offset() > 1 ? bytes_at(buffer.offset(), buffer.size()) : bytes_of(buffer.data());
    });
    if (model_.buffers.empty()) model_.buffers.emplace_back();
    model_.buffers[0] = {};
    model_.subgraphs = each(root_->subgraphs(), [&](const fb::Subgraph& subgraph) { return decode(subgraph); });
    if (model_.subgraphs.empty()) damaged("it has no subgraph");
    model_.signatures = each(root_->signatures(), [&](const fb::Signature& signature) {
      const size_t subgraph = checked(signature.subgraph(), model_.subgraphs.size(), "subgraph");
      const size_t tensors = model_.subgraphs[subgraph].tensors.size();
      return Signature{word(signature.key()), subgraph, named(signature.inputs(), tensors, "tensor"),
                       named(signature.outputs(), tensors, "tensor")};
    });
    model_.metadata = named(root_->metadata(), model_.buffers.size(), "buffer");
    model_.archive = find_archive(file_);
    return std::move(model_);
  }

 private:
  static size_t checked(int64_t index, size_t count, std::string_view what) {
    if (index < 0 || static_cast<size_t>(index) >= count) damaged("it refers to {} {}, but has {}", what, index, count);
    return index;
  }

  /// Tables may share a list, so a small file can stand for any number of copies.
  void spend(size_t bytes) { check_memory(spent_ += bytes); }

  size_t place_of(const void* field) const { return field ? static_cast<const char*>(field) - file_.data() : 0; }

  std::string_view bytes_at(uint64_t place, uint64_t size) const {
    if (place > file_.size() || size > file_.size() - place) damaged("it ends before its data does");
    return file_.substr(place, size);
  }

  static std::string_view bytes_of(const flatbuffers::Vector<uint8_t>* list) {
    return list ? std::string_view(reinterpret_cast<const char*>(list->data()), list->size()) : std::string_view();
  }

  /// The verifier does not check that an element is aligned.
  template <class T>
  T scalar_at(size_t place) const {
    T value;
    std::memcpy(&value, bytes_at(place, sizeof(T)).data(), sizeof(T));
    return value;
  }

  /// Of a list or a string at this place.
  template <class To, class From>
  std::vector<To> elements_at(size_t place) {
    if (place == 0) return {};
    const size_t count = scalar_at<uint32_t>(place);
    bytes_at(place + 4, count * sizeof(From));
    spend(count * sizeof(To));
    std::vector<To> elements(count);
    for (size_t i = 0; i < count; ++i) elements[i] = scalar_at<From>(place + 4 + i * sizeof(From));
    return elements;
  }

  template <class T>
  Shape integers(const flatbuffers::Vector<T>* list) {
    return elements_at<int64_t, T>(place_of(list));
  }

  std::string word(const flatbuffers::String* source) {
    spend(source ? source->size() : 0);
    return source ? source->str() : "";
  }

  template <class T, class Decode>
  std::vector<std::invoke_result_t<Decode, const T&>> each(const flatbuffers::Vector<Offset<T>>* tables,
                                                           Decode decode_one) {
    std::vector<std::invoke_result_t<Decode, const T&>> decoded;
    spend(size_or_zero(tables) * sizeof(decoded[0]));
    for (size_t i = 0; i < size_or_zero(tables); ++i) decoded.push_back(decode_one(*tables->Get(i)));
    return decoded;
  }

  NamedIndices named(const flatbuffers::Vector<Offset<fb::NamedIndex>>* entries, size_t count, std::string_view what) {
    return each(entries, [&](const fb::NamedIndex& entry) {
      return std::pair<std::string, int64_t>(word(entry.name()), checked(entry.index(), count, what));
    });
  }

  Subgraph decode(const fb::Subgraph& source) {
    Subgraph subgraph{word(source.name()), each(source.tensors(), [&](const fb::Tensor& x) { return decode(x); }),
                      integers(source.inputs()), integers(source.outputs()),
                      each(source.operators(), [&](const fb::Operator& op) { return decode(op); })};
    for (size_t i = 0; i < subgraph.tensors.size(); ++i) {
      const fb::Quantization* levels = source.tensors()->Get(i)->quantization();
      if (levels && levels->details_kind() == kBlockDetails && levels->details())
        decode_blocks(table_of(levels->details()), subgraph, subgraph.tensors[i]);
    }
    const auto check_all = [&](const Shape& indices, bool may_omit = false) {
      for (const int64_t index : indices) {
        if (!may_omit || index != kNoTensor) checked(index, subgraph.tensors.size(), "tensor");
      }
    };
    check_all(subgraph.inputs);
    check_all(subgraph.outputs);
    for (const Operator& op : subgraph.operators) {
      check_all(op.inputs, true);
      check_all(op.outputs);
    }
    return subgraph;
  }

  TensorInfo decode(const fb::Tensor& source) {
    TensorInfo tensor{word(source.name()), dtype_of_code(source.type()), integers(source.shape()),
                      checked(source.buffer(), model_.buffers.size(), "buffer")};
    if (std::ranges::any_of(tensor.shape, [](int64_t size) { return size < 0; }))
      damaged("the tensor {} has the shape {}", quote(tensor.name), tensor.shape);
    const Shape signature = integers(source.shape_signature());
    for (size_t axis = 0; signature.size() == tensor.shape.size() && axis < signature.size(); ++axis) {
      if (signature[axis] < 0 && model_.buffers[tensor.buffer].empty()) tensor.shape[axis] = -1;
    }
    tensor.is_variable = source.is_variable();
    tensor.places.buffer = place_of(table_of(&source).GetAddressOf(fb::Tensor::VT_BUFFER));
    if (source.external_buffer() != 0) tensor.obstacle = "weights in another file are not supported";
    if (source.quantization()) decode(*source.quantization(), tensor);
    if (const fb::Sparsity* sparsity = source.sparsity()) {
      tensor.sparsity = {integers(sparsity->order()), integers(sparsity->blocked_axes()),
                         each(sparsity->levels(), [&](const fb::SparseLevel& level) {
                           return Sparsity::Level{level.is_compressed(), level.size(),
                                                  indices(level.segments_type(), level.segments()),
                                                  indices(level.indices_type(), level.indices())};
                         })};
    }
    return tensor;
  }

  Shape indices(fb::Indices kind, const void* table) {
    if (table && kind == fb::Indices_Int32s) return integers(static_cast<const fb::Int32s*>(table)->values());
    if (table && kind == fb::Indices_Uint16s) return integers(static_cast<const fb::Uint16s*>(table)->values());
    if (table && kind == fb::Indices_Uint8s) return integers(static_cast<const fb::Uint8s*>(table)->values());
    return {};
  }

  void decode(const fb::Quantization& source, TensorInfo& tensor) {
    if (source.details_kind() != 0) tensor.obstacle = "this kind of quantisation is not supported";
    Quantization found{elements_at<float, float>(place_of(source.scales())), integers(source.zero_points()),
                       source.axis()};
    // Old converters leave scales on floats, and zeros on plain integers.
    const bool has_levels = is_integer(tensor.dtype) || is_storage(tensor.dtype);
    if (!has_levels || std::ranges::all_of(found.scales, [](float scale) { return scale == 0; })) return;
    const auto count = std::ssize(found.scales);
    if (count == 1 || tensor.shape.size() == 1) found.axis = 0;
    const bool fits =
        count == 1 || (found.axis >= 0 && found.axis < std::ssize(tensor.shape) && tensor.shape[found.axis] == count);
    const bool has_each = std::ssize(found.zero_points) == count;
    if (!fits || (!has_each && found.zero_points.size() > 1) ||
        !std::ranges::all_of(found.scales, [](float scale) { return std::isfinite(scale); }))
      damaged("the scales of the tensor {} do not fit it", quote(tensor.name));
    tensor.places.scales = place_of(source.scales()->Data());
    tensor.places.zero_points = has_each ? place_of(source.zero_points()->Data()) : 0;
    found.zero_points.resize(count, found.zero_points.empty() ? 0 : int64_t{found.zero_points[0]});
    tensor.quantization = std::move(found);
  }

  /// The slots are the tensor of scales, that of zero points, and the size of a block along the last axis. Only
  /// symmetric weights with float16 scales lose their obstacle.
  void decode_blocks(const Table& details, const Subgraph& subgraph, TensorInfo& tensor) {
    const auto field = [&](size_t slot) {
      const size_t place = place_of(details.GetAddressOf(slot_offset(slot)));
      return place == 0 ? 0 : scalar_at<int32_t>(place);
    };
    const TensorInfo& scales = subgraph.tensors[checked(field(0), subgraph.tensors.size(), "tensor")];
    const int64_t block = field(2);
    const bool has_levels = tensor.dtype == DType::int4 || tensor.dtype == DType::int8 || tensor.dtype == DType::int2;
    if (field(1) > 0 || !has_levels || scales.dtype != DType::float16 || model_.buffers[tensor.buffer].empty()) return;
    const std::string_view bytes = model_.buffers[scales.buffer];
    const int64_t count = element_count(scales.shape);
    if (block < 1 || tensor.shape.empty() || tensor.shape.back() % block != 0 || count > std::ssize(bytes) / 2 ||
        element_count(tensor.shape) / block != count)
      damaged("the scales of the tensor {} do not fit it", quote(tensor.name));
    spend(count * (sizeof(float) + sizeof(int64_t)));
    Array halves = Array::empty(DType::float16, {count});
    std::copy_n(bytes.data(), halves.bytes(), static_cast<char*>(halves.mutable_data()));
    const Array floats = halves.cast(DType::float32);
    tensor.quantization = {{floats.values<float>().begin(), floats.values<float>().end()}, Shape(count, 0), 0, block};
    tensor.places.scales = place_of(bytes.data());
    tensor.obstacle.clear();
  }

  Operator decode(const fb::Operator& source) {
    const size_t index = checked(source.code_index(), size_or_zero(root_->codes()), "op code");
    const fb::OpCode& entry = *root_->codes()->Get(index);
    const int code = std::max<int>(entry.narrow_code(), entry.code());
    Operator op{text("BUILTIN_{}", code), integers(source.inputs()), integers(source.outputs()), {},
                entry.version(),          code == kCustomCode};
    if (op.is_custom) {
      op.op = word(entry.custom_name());
      op.options = custom_options(op.op, source.large_options_offset() > 1
                                             ? bytes_at(source.large_options_offset(), source.large_options_size())
                                             : bytes_of(source.custom_options()));
    } else if (const Builtin* builtin = find_builtin(code)) {
      // To the runtime, options of another kind are as good as none.
      const fb::Opaque* table = nullptr;
      if (builtin->options_kind == source.options_kind()) table = source.options();
      if (builtin->options_kind == kSecondUnion + source.second_options_kind()) table = source.second_options();
      op.op = builtin->name;
      const std::vector<OptionField> fields = builtin->fields();
      spend(fields.size() * sizeof(Attributes::value_type));
      for (size_t slot = 0; slot < fields.size(); ++slot) {
        const size_t place = table ? place_of(table_of(table).GetAddressOf(slot_offset(slot))) : 0;
        if (fields[slot].kind != FieldKind::skipped)
          op.options.emplace(fields[slot].name, option_at(place, fields[slot]));
      }
    }
    return op;
  }

  /// The verifier has not looked inside the table. The place is 0 for a field that is left out.
  Attribute option_at(size_t place, const OptionField& field) {
    const auto target = [&] { return place == 0 ? 0 : place + scalar_at<uint32_t>(place); };
    const auto value = [&]<class T>(T fallback) { return place == 0 ? fallback : scalar_at<T>(place); };
    switch (field.kind) {
      case FieldKind::flag: return value(static_cast<uint8_t>(field.fallback)) != 0;
      case FieldKind::byte: return int64_t{value(int8_t{0})};
      case FieldKind::integer: return int64_t{value(int32_t{field.fallback})};
      case FieldKind::wide_integer: return value(int64_t{0});
      case FieldKind::number: return double{value(0.0F)};
      case FieldKind::dtype: return dtype_of_code(value(int8_t{0}));
      case FieldKind::integers: return elements_at<int64_t, int32_t>(target());
      case FieldKind::numbers: return elements_at<double, float>(target());
      case FieldKind::word: {
        const std::vector<char> letters = elements_at<char, char>(target());
        return std::string(letters.begin(), letters.end());
      }
      default: return std::string(field.words()[checked(value(uint8_t{0}), field.words().size(), field.name)]);
    }
  }

  /// Each custom op has its own encoding, so only those that regraft runs are read.
  Attributes custom_options(std::string_view op, std::string_view bytes) {
    spend(bytes.size());
    if (op == "Convolution2DTransposeBias") {
      // A C struct, whose enum for the padding starts at 1.
      if (bytes.size() < 12) damaged("the options of {} are cut short", op);
      const auto field = [&](size_t i) { return int64_t{scalar_at<int32_t>(place_of(bytes.data()) + 4 * i)}; };
      return {{"padding", std::string(checked(field(0) - 1, 2, "padding") == 0 ? "SAME" : "VALID")},
              {"stride_w", field(1)},
              {"stride_h", field(2)}};
    }
    if (op != "TFLite_Detection_PostProcess") return {};
    const std::vector<uint8_t> aligned(bytes.begin(), bytes.end());
    std::vector<uint8_t> visited;
    if (!flexbuffers::VerifyBuffer(aligned.data(), aligned.size(), &visited))
      damaged("the options of {} are no FlexBuffer", op);
    const flexbuffers::Map map = flexbuffers::GetRoot(aligned).AsMap();
    Attributes options{{"use_regular_nms", map["use_regular_nms"].AsBool()}, {"detections_per_class", int64_t{100}}};
    for (const char* name : {"max_detections", "max_classes_per_detection", "detections_per_class", "num_classes"}) {
      if (map[name].IsIntOrUint()) options[name] = int64_t{map[name].AsInt32()};
    }
    for (const char* name : {"nms_score_threshold", "nms_iou_threshold", "y_scale", "x_scale", "h_scale", "w_scale"}) {
      if (map[name].IsNumeric()) options[name] = double{static_cast<float>(map[name].AsDouble())};
    }
    return options;
  }

  std::string_view file_;
  const fb::Model* root_ = nullptr;
  Model model_;
  size_t spent_ = 0;
};

Offset<fb::Buffer> encode_buffer(Builder& builder, std::string_view bytes) {
  if (builder.GetSize() + bytes.size() > kLargestFlatBuffer)
    unsupported("a TFLite file of over 2 GB cannot be written");
  if (bytes.empty()) return fb::CreateBuffer(builder);
  builder.ForceVectorAlignment(bytes.size(), 1, kBufferAlignment);
  return fb::CreateBuffer(builder, builder.CreateVector(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()));
}

std::string finish(Builder& builder, Offset<fb::Model> root) {
  fb::FinishModelBuffer(builder, root);
  return {reinterpret_cast<const char*>(builder.GetBufferPointer()), builder.GetSize()};
}

class Encoder {
 public:
  std::string run(const Model& model) {
    const auto buffers = each(model.buffers, [&](std::string_view bytes) { return encode_buffer(builder_, bytes); });
    const auto subgraphs = each(model.subgraphs, [&](const Subgraph& subgraph) { return encode(subgraph); });
    const auto signatures = each(model.signatures, [&](const Signature& signature) {
      const auto inputs = named(signature.inputs);
      const auto outputs = named(signature.outputs);
      return fb::CreateSignature(builder_, inputs, outputs, builder_.CreateString(signature.key), signature.subgraph);
    });
    const auto codes = each(codes_, [&](const std::pair<int, int>& entry) {
      return fb::CreateOpCode(builder_, static_cast<int8_t>(std::min(entry.first, 127)), 0, entry.second, entry.first);
    });
    const auto metadata = named(model.metadata);
    const auto description = builder_.CreateString("regraft");
    std::string file = finish(builder_, fb::CreateModel(builder_, kSchemaVersion, codes, subgraphs, description,
                                                        buffers, 0, metadata, signatures));
    return file += placed_archive(model.archive, file.size());
  }

 private:
  template <class T, class Encode>
  Offset<flatbuffers::Vector<std::invoke_result_t<Encode, const T&>>> each(const std::vector<T>& items,
                                                                           Encode encode_one) {
    std::vector<std::invoke_result_t<Encode, const T&>> tables;
    for (const T& item : items) tables.push_back(encode_one(item));
    return builder_.CreateVector(tables);
  }

  Offset<flatbuffers::Vector<int32_t>> integers(const Shape& list) {
    return builder_.CreateVector(std::vector<int32_t>(list.begin(), list.end()));
  }

  Offset<flatbuffers::Vector<Offset<fb::NamedIndex>>> named(const NamedIndices& entries) {
    return each(entries, [&](const NamedIndices::value_type& entry) {
      return fb::CreateNamedIndex(builder_, builder_.CreateString(entry.first), entry.second);
    });
  }

  Offset<fb::Subgraph> encode(const Subgraph& subgraph) {
    const auto tensors = each(subgraph.tensors, [&](const TensorInfo& tensor) { return encode(tensor); });
    const auto operators = each(subgraph.operators, [&](const Operator& op) { return encode(op); });
    const auto inputs = integers(subgraph.inputs);
    const auto outputs = integers(subgraph.outputs);
    return fb::CreateSubgraph(builder_, tensors, inputs, outputs, operators, builder_.CreateString(subgraph.name));
  }

  Offset<fb::Tensor> encode(const TensorInfo& tensor) {
    Shape sizes = tensor.shape;
    std::ranges::replace(sizes, -1, 1);
    const auto shape = integers(sizes);
    const auto signature = sizes == tensor.shape ? 0 : integers(tensor.shape);
    const auto quantization = tensor.quantization ? encode(tensor.quantization) : 0;
    return fb::CreateTensor(builder_, shape, code_of(tensor.dtype), tensor.buffer, builder_.CreateString(tensor.name),
                            quantization, false, 0, signature, true);
  }

  Offset<fb::Quantization> encode(const Quantization& levels) {
    const auto scales = builder_.CreateVector(levels.scales);
    const auto zero_points = builder_.CreateVector(levels.zero_points);
    return fb::CreateQuantization(builder_, 0, 0, scales, zero_points, 0, 0, static_cast<int32_t>(levels.axis));
  }

  Offset<fb::Operator> encode(const Operator& op) {
    const Builtin& builtin = *find_builtin(op.op);
    const std::pair code(builtin.code, op.version);
    const size_t index = std::ranges::find(codes_, code) - codes_.begin();
    if (index == codes_.size()) codes_.push_back(code);
    const auto inputs = integers(op.inputs);
    const auto outputs = integers(op.outputs);
    if (builtin.options_kind == 0) return fb::CreateOperator(builder_, index, inputs, outputs);
    return fb::CreateOperator(builder_, index, inputs, outputs, builtin.options_kind, options(builtin, op.options));
  }

  /// Scalars only: no op that is written has others.
  Offset<fb::Opaque> options(const Builtin& builtin, const Attributes& given) {
    const std::vector<OptionField> fields = builtin.fields();
    const flatbuffers::uoffset_t start = builder_.StartTable();
    for (size_t slot = 0; slot < fields.size(); ++slot) {
      const OptionField& field = fields[slot];
      const auto entry = given.find(field.name);
      if (entry == given.end()) continue;
      const Attribute& value = entry->second;
      const auto add = [&]<class T>(T scalar) { builder_.AddElement<T>(slot_offset(slot), scalar, field.fallback); };
      if (field.kind == FieldKind::flag) {
        add(uint8_t{std::get<bool>(value)});
      } else if (field.kind == FieldKind::integer) {
        add(static_cast<int32_t>(std::get<int64_t>(value)));
      } else if (field.kind == FieldKind::number) {
        add(static_cast<float>(std::get<double>(value)));
      } else if (field.kind == FieldKind::dtype) {
        add(code_of(std::get<DType>(value)));
      } else {
        add(static_cast<int8_t>(std::ranges::find(field.words(), std::get<std::string>(value)) -
                                field.words().begin()));
      }
    }
    return builder_.EndTable(start);
  }

  Builder builder_;
  /// Each op's code, and its version.
  std::vector<std::pair<int, int>> codes_;
};

}  // namespace

bool has_identifier(std::string_view head) { return head.size() >= 8 && fb::ModelBufferHasIdentifier(head.data()); }

Model decode_model(std::string_view file) { return Decoder(file).run(); }

std::string encode_model(const Model& model) { return Encoder().run(model); }

std::string append_buffers(std::string_view file, const std::vector<std::string>& buffers) {
  // In a damaged file, new weights may have gone over a table.
  const fb::Model& old = verified_root(file);
  if (!old.buffers()) damaged("its weights overlap its tables");
  const auto is_outside = [](const fb::Buffer* buffer) { return buffer->offset() > 1; };
  const size_t slots = (flatbuffers::ReadScalar<flatbuffers::voffset_t>(table_of(&old).GetVTable()) - 4) / 2;
  if (file.size() > kLargestFlatBuffer || slot_offset(slots) > fb::Model::VT_EXTERNAL_BUFFERS + 2 ||
      std::any_of(old.buffers()->begin(), old.buffers()->end(), is_outside)) {
    unsupported("tensors that share their data now differ, and a file of this kind cannot be given more; save as ONNX");
  }
  // The builder works backwards, and knows a place by its distance from the end.
  Builder builder;
  const size_t padding = flatbuffers::PaddingBytes(file.size(), kBufferAlignment);
  builder.Pad(padding);
  builder.PushBytes(reinterpret_cast<const uint8_t*>(file.data()), file.size());
  builder.Align(kBufferAlignment);
  const auto kept = [&]<class T>(const T* object) {
    return Offset<T>(object ? file.size() + padding - (reinterpret_cast<const char*>(object) - file.data()) : 0);
  };
  std::vector<Offset<fb::Buffer>> all;
  for (const fb::Buffer* buffer : *old.buffers()) all.push_back(kept(buffer));
  for (const std::string& bytes : buffers) all.push_back(encode_buffer(builder, bytes));
  std::string grown =
      finish(builder,
             fb::CreateModel(builder, old.version(), kept(old.codes()), kept(old.subgraphs()), kept(old.description()),
                             builder.CreateVector(all), kept(old.old_metadata()), kept(old.metadata()),
                             kept(old.signatures()), kept(old.external_groups()), kept(old.external_buffers())));
  const std::string_view archive = find_archive(file);
  grown.resize(grown.size() - padding - archive.size());
  return grown += placed_archive(archive, grown.size());
}

}  // namespace regraft::tflite
