#include "bindings/c/capi.hpp"

#include <cstdio>
#include <stdexcept>

#include "core/check.hpp"
#include "spotweld/errors.hpp"

namespace spotweld::capi {
namespace {

/// Of a fixed size, so that reporting a failure cannot itself fail.
thread_local char last_error[1024];

SpotweldStatus record(SpotweldStatus status, const char* message) {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

}  // namespace

SpotweldStatus record_failure() noexcept {
  try {
    throw;
  } catch (const Failure& failure) {
    return failure.status;
  } catch (const std::invalid_argument& error) {
    return record(SPOTWELD_ERROR_INVALID_ARGUMENT, error.what());
  } catch (const DeviceError& error) {
    return record(SPOTWELD_ERROR_DEVICE, error.what());
  } catch (const std::exception& error) {
    return record(SPOTWELD_ERROR_INTERNAL, error.what());
  } catch (...) {
    return record(SPOTWELD_ERROR_INTERNAL, "spotweld: an unknown exception");
  }
}

Device device_of(std::string_view op, SpotweldDevice device) {
  if (device.kind == SPOTWELD_DEVICE_CPU) return Device::cpu();
  if (device.kind == SPOTWELD_DEVICE_CUDA) return Device::cuda(device.index);
  Check(op).fail("device kind", "SPOTWELD_DEVICE_CPU or SPOTWELD_DEVICE_CUDA",
                 to_string(device.kind));
}

}  // namespace spotweld::capi

const char* spotweld_last_error() { return spotweld::capi::last_error; }
