// Reads recipes, and works out the shape of each.
#include <algorithm>

#include "container/tagged.h"
#include "weights/elements.h"
#include "weights/recipes.h"

namespace glassrt {
namespace {

constexpr int kMostDepth = 200;
constexpr int64_t kMostPaths = 1 << 16;
constexpr size_t kMostAxes = 64;
// Above whatever the compiler's folding can afford.
constexpr int64_t kBaseElements = 1 << 28, kGrowth = 128;

void read_reshape(Recipe& recipe, const Shape& from, const Json& settings) {
  Shape& shape = recipe.shape = integers_of(settings["shape"]);
  if (const auto open = std::find(shape.begin(), shape.end(), -1); open != shape.end()) {
    *open = 1;
    *open = product(from) / std::max<int64_t>(product(shape), 1);
  }
  expect(product(shape) == product(from), "a weight of ", from, " cannot be reshaped to ", shape);
}

void read_transpose(Recipe& recipe, const Shape& from, const Json& settings) {
  recipe.steps = integers_of(settings["perm"]);
  expect(is_permutation_of_axes(recipe.steps, from.size()), "a weight's transpose is invalid");
  recipe.shape = permuted(from, recipe.steps);
}

void read_slice(Recipe& recipe, const Shape& from, const Json& settings) {
  const Shape& starts = recipe.starts = integers_of(settings["starts"]);
  const Shape& steps = recipe.steps = integers_of(settings["steps"]);
  const Shape& shape = recipe.shape = integers_of(settings["shape"]);
  bool fits =
      starts.size() == from.size() && steps.size() == from.size() && shape.size() == from.size();
  for (size_t axis = 0; fits && axis < from.size(); axis++) {
    const Int last = starts[axis] + (Int{shape[axis]} - 1) * steps[axis];
    const bool inside = starts[axis] < from[axis] && 0 <= last && last < from[axis];
    fits = starts[axis] >= 0 && steps[axis] != 0 && (shape[axis] == 0 || inside);
  }
  expect(fits, "a slice reaches outside ", from);
}

void read_concat(Recipe& recipe, const Shape& from, const Json& settings) {
  const int64_t axis = settings["axis"].integer();
  recipe.axis = axis < 0 ? axis + from.size() : axis;
  expect(recipe.axis < from.size(), "a weight's concat has no such axis");
  recipe.shape = from;
  int64_t& total = recipe.shape[recipe.axis] = 0;
  for (const RecipePointer& piece : recipe.operands) {
    Shape others = piece->shape;
    expect(others.size() == from.size(), "the pieces of a weight's concat do not fit");
    others[recipe.axis] = total = plus(total, others[recipe.axis]);
    expect(others == recipe.shape, "the pieces of a weight's concat do not fit");
  }
}

void read_pad(Recipe& recipe, const Shape& from, const Json& settings) {
  const Shape after = integers_of(settings["after"]);
  recipe.starts = integers_of(settings["before"]);
  expect(recipe.starts.size() == from.size() && after.size() == from.size(),
         "a weight's pad has the wrong rank");
  for (size_t axis = 0; axis < from.size(); axis++) {
    recipe.shape.push_back(plus(plus(recipe.starts[axis], from[axis]), after[axis]));
  }
  const Json& fill = settings["fill"];
  const Array& element = recipe.fill = Array::allocate(recipe.operands[0]->dtype, {});
  if (is_real(fill)) {
    const double value = real_of(fill);
    encode(element.dtype, &value, 1, element.data);
  } else {
    const auto value = static_cast<int64_t>(fill.wide());
    encode(element.dtype, &value, 1, element.data, fill.wide() >= 0);
  }
}

void read_gather(Recipe& recipe, const Shape& from, const Json& settings) {
  const Recipe& index = *recipe.operands[1];
  expect(index.dtype->is_integer(), "a gather has ", index.dtype->name, " indices");
  const int axis = number_below(from.size(), settings["axis"], "axis");
  recipe.axis = axis;
  recipe.shape = from;
  recipe.shape.erase(recipe.shape.begin() + axis);
  recipe.shape.insert(recipe.shape.begin() + axis, index.shape.begin(), index.shape.end());
}

void read_bitcast(Recipe& recipe, const Shape& from, const Json& /*settings*/) {
  expect(recipe.dtype->bytes() == recipe.operands[0]->dtype->bytes(), "a bitcast changes a width");
  recipe.shape = from;
}

void read_formula(Recipe& recipe, const std::string& name) {
  std::vector<DType> types;
  Shape& shape = recipe.shape;
  for (const RecipePointer& operand : recipe.operands) {
    types.push_back(operand->dtype);
    const Shape& own = operand->shape;
    shape.insert(shape.begin(), std::max(own.size(), shape.size()) - shape.size(), 1);
    for (size_t axis = 0; axis < own.size(); axis++) {
      int64_t& size = shape[shape.size() - own.size() + axis];
      if (size == 1) size = own[axis];
      expect(own[axis] == 1 || own[axis] == size, "a weight's operands do not broadcast");
    }
  }
  recipe.function = &function_for(name, types);
}

void read_action(Recipe& recipe, const std::string& name, const Json& settings) {
  static constexpr struct {
    const char* name;
    Recipe::Action action;
    size_t operands;  // 0 for any number
    void (*read)(Recipe&, const Shape&, const Json&);
  } kActions[] = {
      {"reshape", Recipe::reshape, 1, read_reshape},
      {"transpose", Recipe::transpose, 1, read_transpose},
      {"slice", Recipe::slice, 1, read_slice},
      {"concat", Recipe::concat, 0, read_concat},
      {"pad", Recipe::pad, 1, read_pad},
      {"gather", Recipe::gather, 2, read_gather},
      {"bitcast", Recipe::bitcast, 1, read_bitcast},
  };
  const size_t count = recipe.operands.size();
  for (const auto& known : kActions) {
    if (name != known.name) continue;
    expect(known.operands == 0 ? count > 0 : count == known.operands, "a weight's ", name,
           " has the wrong operands");
    recipe.action = known.action;
    return known.read(recipe, recipe.operands[0]->shape, settings);
  }
  read_formula(recipe, name);
}

class RecipeReader {
 public:
  RecipeReader(const NamedWeights& weights, const std::vector<StoredArray>& literals)
      : weights_(weights), literals_(literals) {
    for (const auto& [name, array] : weights) most_ += Int{kGrowth} * product(array.shape);
  }

  RecipePointer read(const Json& item) {
    if (tag_of(item) == "recipe")
      return ended_[number_below(ended_.size(), item["recipe"], "recipe")];
    const Json& fields = item["Recipe"];
    const std::string& action = fields["action"].string();
    Recipe recipe;
    recipe.dtype = dtype_named(fields["dtype"]["dtype"].string());
    for (const Json& operand : listed(fields, "operands")) recipe.operands.push_back(read(operand));
    if (const Json* data = optional_field(fields, "data")) {
      set_array(recipe, literals_[number_below(literals_.size(), (*data)["array"], "array")]);
    } else if (action == "weight") {
      const std::string& name = fields["settings"]["dict"]["name"].string();
      expect(weights_.contains(name), "the weight ", quote(name), " is missing");
      set_array(recipe, weights_.at(name));
    } else {
      read_action(recipe, action, fields["settings"]["dict"]);
    }
    measure(recipe);
    return ended_.emplace_back(std::make_shared<const Recipe>(std::move(recipe)));
  }

 private:
  static void set_array(Recipe& recipe, const StoredArray& array) {
    recipe.action = Recipe::stored;
    recipe.operands.clear();
    recipe.array = array;
    recipe.dtype = array.dtype;
    recipe.shape = array.shape;
  }

  void measure(Recipe& recipe) const {
    Int spanned = 1;  // an empty array has strides too
    for (const int64_t size : recipe.shape) {
      spanned *= std::max<int64_t>(size, 1);
      expect(size >= 0 && recipe.shape.size() <= kMostAxes &&
                 spanned <= (recipe.action == Recipe::stored ? Int{1} << 48 : most_),
             "a weight's recipe would make an array of shape ", recipe.shape);
    }
    recipe.largest = product(recipe.shape);
    recipe.paths = recipe.operands.empty() ? 1 : 0;
    for (const RecipePointer& operand : recipe.operands) {
      recipe.depth = std::max(recipe.depth, 1 + operand->depth);
      recipe.paths += operand->paths;
      recipe.largest = std::max(recipe.largest, operand->largest);
    }
    expect(recipe.depth <= kMostDepth && recipe.paths <= kMostPaths,
           "a weight's recipe is too long");
  }

  const NamedWeights& weights_;
  const std::vector<StoredArray>& literals_;
  std::vector<RecipePointer> ended_;
  Int most_ = kBaseElements;
};

}  // namespace

std::vector<RecipePointer> read_recipes(std::span<const Json> items, const NamedWeights& weights,
                                        const std::vector<StoredArray>& literals) {
  RecipeReader reader(weights, literals);
  std::vector<RecipePointer> recipes;
  for (const Json& item : items) recipes.push_back(reader.read(item));
  return recipes;
}

}  // namespace glassrt
