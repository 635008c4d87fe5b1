// Reads what a plugin's host code is told of its node.
#include <algorithm>

#include "container/plan_reader.h"
#include "container/tagged.h"
#include "weights/elements.h"

namespace glassrt {
namespace {

std::string bytes_of(const Json& item, const std::vector<StoredArray>& arrays) {
  return arrays[number_below(arrays.size(), item["bytes"], "array")].bytes.copy();
}

void read_tensor_attribute(const Json& fields, const std::vector<StoredArray>& arrays,
                           PluginAttribute& attribute) {
  const DType dtype = dtype_named(fields["dtype"]["dtype"].string());
  const std::string data = bytes_of(fields["data"], arrays);
  attribute.count = std::ssize(data) / dtype->bytes();
  if (dtype->kind == TypeInfo::real) {
    attribute.kind = PluginAttribute::floats;
    attribute.reals.resize(attribute.count);
    decode(dtype, data.data(), attribute.count, attribute.reals.data());
  } else {
    attribute.integers.resize(attribute.count);
    decode(dtype, data.data(), attribute.count, attribute.integers.data());
  }
}

void read_list_attribute(std::span<const Json> items, PluginAttribute& attribute) {
  attribute.count = std::ssize(items);
  if (!items.empty() && items[0].kind() == Json::Kind::string) {
    attribute.kind = PluginAttribute::text;
    for (const Json& item : items) (attribute.characters += item.string()) += '\0';
  } else if (std::any_of(items.begin(), items.end(), is_real)) {
    attribute.kind = PluginAttribute::floats;
    for (const Json& item : items) attribute.reals.push_back(real_of(item));
  } else {
    for (const Json& item : items) attribute.integers.push_back(item.integer());
  }
}

PluginAttribute read_attribute(const Json& value, const std::vector<StoredArray>& arrays) {
  PluginAttribute attribute;
  const std::string tag = value.kind() == Json::Kind::object ? tag_of(value) : "";
  if (tag == "TensorAttribute") {
    read_tensor_attribute(value[tag], arrays, attribute);
  } else if (tag == "bytes" || value.kind() == Json::Kind::string) {
    attribute.kind = PluginAttribute::text;
    attribute.characters = tag.empty() ? value.string() : bytes_of(value, arrays);
    attribute.count = std::ssize(attribute.characters);
  } else if (tag == "tuple" || value.kind() == Json::Kind::list) {
    read_list_attribute(items_of(value), attribute);
  } else {
    read_list_attribute({&value, 1}, attribute);
  }
  return attribute;
}

}  // namespace

HostCode read_plugin(const Json& fields, const std::vector<StoredArray>& arrays) {
  HostCode code;
  code.op_type = fields["op_type"].string();
  code.domain = fields["domain"].string();
  code.format = fields["format"].string();
  code.file = fields["file"].string();
  for (const Json& operand : items_of(fields["operands"])) {
    const std::string& role = operand["Operand"]["role"].string();
    code.roles.push_back(one_of<HostCode::Role>({"input", "output", "workspace"}, role));
  }
  const Json& attributes = fields["attributes"]["dict"];
  for (size_t i = 0; i < attributes.keys().size(); i++) {
    if (attributes.values()[i].is_null()) continue;
    code.attributes.push_back(read_attribute(attributes.values()[i], arrays));
    code.attributes.back().name = attributes.keys()[i];
  }
  return code;
}

}  // namespace glassrt
