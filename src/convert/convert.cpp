#include "convert/convert.h"

#include <fmt/format.h>

#include "convert/metadata.h"
#include "convert/output.h"
#include "convert/passes.h"
#include "core/error.h"

namespace pergola::convert {
namespace {

// All that the output depends on.
std::string describe_job(const Source& source, const ConvertOptions& options, double bits) {
  return fmt::format("source {}\nbits {}\nhalf bits of the head {}, MTP {}, vision {}\ncalibration {} x {}\ntext {}\n",
                     source.model().fingerprint(), bits, options.fixed.head, options.fixed.mtp, options.fixed.vision,
                     options.calibration_rows, options.calibration_length,
                     options.calibration_text ? std::hash<std::string>()(*options.calibration_text) : 0);
}

}  // namespace

ConvertResult convert_model(const ConvertOptions& options) {
  const Source source(options.source);
  const std::filesystem::path output = check_output(options.output, options.source);
  const std::vector<std::string> mends = list_mends(source);
  double bits = options.bits;
  if (!options.fit.empty()) {
    const int context = std::min(options.fit_context, source.model().config().max_context);
    bits = fitting_bits(source.model(), options.fixed, options.fit, context);
    options.notice(fmt::format("{:.2f} bits a weight fit beside a context of {}", bits, context));
  }
  const Device device(options.devices, options.thread_count);
  source.check_values(options.thread_count);

  const WorkFolder work(output, describe_job(source, options, bits));
  if (work.is_resumed()) options.notice(fmt::format("resuming from {}", work.path().string()));
  if (work.is_restarted())
    options.notice(fmt::format("{} is from another release: starting again", work.path().string()));
  options.notice("converting on " + device.name());
  for (const std::string& mend : mends) options.notice(mend);

  const Calibration calibration = make_calibration(source.model(), options, device, work);
  const std::vector<Group> groups = list_groups(source.model().config());
  const Conversion conversion{options, source, work, device, calibration, groups};
  const std::vector<int> rates = choose_rates(groups, measure_costs(conversion, bits), bits);
  const QuantizedModel quantized = quantize_model(conversion, rates);

  const OutputDescription description{mean_bits(groups, rates), options.fixed, calibration.row_count,
                                      calibration.row_length};
  const size_t byte_count = assemble(source, quantized.parts, description, work.start_model());
  work.publish();
  return {description.bits, byte_count, quantized.divergence, calibration.held_out_tokens()};
}

}  // namespace pergola::convert
