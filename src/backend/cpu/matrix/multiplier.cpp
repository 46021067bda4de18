#include "backend/cpu/matrix/multiplier.h"

#include <algorithm>

#include "core/error.h"
#include "core/numeric.h"

namespace pergola::cpu {
namespace {

constexpr int group_outputs = 128;

// Roughly in multiply-adds: fetching and decoding a weight takes as long as a few rows' arithmetic.
size_t work_per_output(const MatrixTask& task) {
  return static_cast<size_t>(task.matrix->padded_inputs) * (task.row_count + 4);
}

bool same_operand(const Product& one, const Product& other) {
  return one.inputs == other.inputs && one.input_rows == other.input_rows && one.row_count == other.row_count &&
         one.matrix->kernel.prepare == other.matrix->kernel.prepare && one.matrix->input_scales == nullptr &&
         other.matrix->input_scales == nullptr;
}

}  // namespace

Multiplier::Multiplier(ThreadPool& pool, std::span<std::byte> operands)
    : pool_(pool), operands_(operands), stagings_(pool.thread_count()) {}

const std::byte* Multiplier::plan_preparations(const Product& product) {
  const size_t row_bytes = product.matrix->operand_bytes();
  std::byte* operand = operands_.data() + operand_bytes_used_;
  operand_bytes_used_ += row_bytes * product.row_count;
  if (operand_bytes_used_ > operands_.size()) fail("a projection is wider than the workspace was made for");
  for (int row = 0; row < product.row_count; ++row) {
    const size_t source = product.input_rows != nullptr ? product.input_rows[row] : row;
    preparations_.push_back(
        {product.matrix, product.inputs + source * product.input_stride, operand + row * row_bytes});
  }
  return operand;
}

// Each part decodes the weights again, so it must have rows enough to pay for that.
void Multiplier::split_rows(const MatrixTask& task, size_t part_count) {
  constexpr int least_rows = 96;
  const int rows = round_up(divide_up(task.row_count, static_cast<int>(part_count)), least_rows);
  for (int first = 0; first < task.row_count; first += rows) {
    MatrixTask& part = tasks_.emplace_back(task);
    part.operand += first * task.matrix->operand_bytes();
    part.row_count = std::min(rows, task.row_count - first);
    part.products += first * task.product_stride;
  }
}

// Tasks start long, so that memory streams, and end short, so that the threads finish together.
void Multiplier::plan_tasks(MatrixTask task, size_t& remaining_work) {
  constexpr size_t least_work = 200'000;
  const size_t unit = task.matrix->output_unit;
  const size_t unit_work = unit * work_per_output(task);
  const int end = task.first_output + task.output_count;
  for (; task.first_output < end; task.first_output += task.output_count) {
    const size_t share = std::max(remaining_work / (size_t{2} * pool_.thread_count()), least_work);
    task.output_count = static_cast<int>(std::min<size_t>(divide_up(share, unit_work) * unit, end - task.first_output));
    remaining_work -= task.output_count * work_per_output(task);
    split_rows(task, divide_up(unit_work, share));
  }
}

void Multiplier::multiply(std::span<const Product> products) {
  operand_bytes_used_ = 0;
  preparations_.clear();
  wholes_.clear();
  tasks_.clear();

  const Product* previous = nullptr;
  const std::byte* operand = nullptr;
  for (const Product& product : products) {
    if (product.row_count == 0) continue;
    if (previous == nullptr || !same_operand(*previous, product)) operand = plan_preparations(product);
    previous = &product;
    const int outputs = product.matrix->padded_outputs;
    MatrixTask whole = {product.matrix,        operand, product.row_count, 0, outputs, product.outputs.data,
                        product.outputs.stride};
    if (product.groups.empty()) wholes_.push_back(whole);
    for (const int32_t group : product.groups) {
      whole.first_output = group * group_outputs;
      whole.output_count = std::clamp(outputs - whole.first_output, 0, group_outputs);
      wholes_.push_back(whole);
    }
  }
  if (previous == nullptr) return;

  size_t work = 0;
  for (const MatrixTask& whole : wholes_) work += whole.output_count * work_per_output(whole);
  for (const MatrixTask& whole : wholes_) plan_tasks(whole, work);

  for_each_row(pool_, preparations_.size(), previous->matrix->inputs, [this](size_t index) {
    const Preparation& row = preparations_[index];
    row.matrix->kernel.prepare(*row.matrix, row.values, row.operand);
  });
  pool_.for_each(tasks_.size(), [this](size_t index, int thread) {
    tasks_[index].matrix->kernel.multiply(tasks_[index], stagings_[thread].bytes);
  });
}

}  // namespace pergola::cpu
