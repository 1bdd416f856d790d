// Converts `std::chrono` values to and from `google.protobuf.Duration` and `google.protobuf.Timestamp`.

#pragma once

#include <chrono>
#include <cstdint>
#include <limits>
#include <optional>
#include <ratio>
#include <type_traits>

namespace weft::detail::calls {

/// The fields of both messages. `nanos` has the sign of a duration, and is never negative in a timestamp.
struct time_fields {
  std::int64_t seconds;
  std::int32_t nanos;
};

template <class T>
inline constexpr bool is_duration = false;
template <class Rep, class Period>
inline constexpr bool is_duration<std::chrono::duration<Rep, Period>> = std::is_arithmetic_v<Rep>;

template <class T>
inline constexpr bool is_timestamp = false;
template <class Duration>
inline constexpr bool is_timestamp<std::chrono::sys_time<Duration>> = is_duration<Duration>;

/// Each conversion returns nullopt if the value is outside the range of the message or of `T`.
template <class T>
class time_converter {
 public:
  static std::optional<time_fields> to_fields(T value) noexcept {
    const std::optional<wide_integer> total = get_nanoseconds(value);
    if (!total) return std::nullopt;
    const wide_integer seconds = divide(*total, std::nano::den);
    if (seconds < min_seconds || seconds > max_seconds) return std::nullopt;
    return time_fields{static_cast<std::int64_t>(seconds),
                       static_cast<std::int32_t>(*total - seconds * std::nano::den)};
  }

  static std::optional<T> from_fields(time_fields fields) noexcept {
    if (fields.seconds < min_seconds || fields.seconds > max_seconds) return std::nullopt;
    if (fields.nanos <= -std::nano::den || fields.nanos >= std::nano::den) return std::nullopt;
    const wide_integer scaled = (wide_integer{fields.seconds} * std::nano::den + fields.nanos) * tick::den;
    if constexpr (std::is_floating_point_v<rep>) {
      return T(unit(static_cast<rep>(static_cast<long double>(scaled) / tick::num)));
    } else {
      const wide_integer count = divide(scaled, tick::num);
      if (count < std::numeric_limits<rep>::min() || count > std::numeric_limits<rep>::max()) return std::nullopt;
      return T(unit(static_cast<rep>(count)));
    }
  }

 private:
  // Either message has a range of more than 64 bits of nanoseconds.
  __extension__ using wide_integer = __int128;
  using rep = T::rep;
  using unit = std::chrono::duration<rep, typename T::period>;
  using tick = std::ratio_divide<typename T::period, std::nano>;

  // The years 1 to 9999, or 10,000 years in either direction.
  static constexpr std::int64_t min_seconds = is_timestamp<T> ? -62'135'596'800 : -315'576'000'000;
  static constexpr std::int64_t max_seconds = is_timestamp<T> ? 253'402'300'799 : 315'576'000'000;

  /// Rounds a timestamp down, and a duration towards zero.
  static wide_integer divide(wide_integer dividend, std::intmax_t divisor) noexcept {
    return dividend / divisor - (is_timestamp<T> && dividend % divisor < 0 ? 1 : 0);
  }

  static std::optional<wide_integer> get_nanoseconds(T value) noexcept {
    const rep count = (value - T()).count();
    if constexpr (std::is_floating_point_v<rep>) {
      const long double total = static_cast<long double>(count) * tick::num / tick::den;
      // Also rejects a NaN.
      if (!(total > -1e30L && total < 1e30L)) return std::nullopt;
      return static_cast<wide_integer>(total + (total < 0 ? -0.5L : 0.5L));
    } else {
      return divide(wide_integer{count} * tick::num, tick::den);
    }
  }
};

}  // namespace weft::detail::calls
