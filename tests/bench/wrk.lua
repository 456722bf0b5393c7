-- Arguments after `--`: the method, the request target, and the body if there is one.
function init(args)
  wrk.method, wrk.path, wrk.body = args[1], args[2], args[3]
end

-- There is no response(): with one, wrk parses every answer in Lua and becomes the bottleneck.
function done(summary, latency)
  local errors = summary.errors
  io.write(string.format(
    '{"calls":%d,"micros":%d,"p50":%d,"p99":%d,"error_statuses":%d,"socket_errors":%d}\n',
    summary.requests, summary.duration, latency:percentile(50), latency:percentile(99),
    errors.status, errors.connect + errors.read + errors.write + errors.timeout))
end
