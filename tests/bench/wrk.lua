-- Arguments after `--`: the method, the request target, and the body's file if there is one.
-- A `%d` in the target takes each call's number.
function init(args)
  wrk.method, wrk.path = args[1], args[2]
  if args[3] then
    wrk.body = assert(io.open(args[3], "rb")):read("*a")
  end
  if wrk.path:find("%d", 1, true) then
    local number = 0
    request = function()
      number = number + 1
      return wrk.format(nil, wrk.path:format(number))
    end
  end
end

-- There is no response(): with one, wrk parses every answer in Lua and becomes the bottleneck.
function done(summary, latency)
  local errors = summary.errors
  io.write(string.format(
    '{"calls":%d,"micros":%d,"p50":%d,"p99":%d,"error_statuses":%d,"socket_errors":%d}\n',
    summary.requests, summary.duration, latency:percentile(50), latency:percentile(99),
    errors.status, errors.connect + errors.read + errors.write + errors.timeout))
end
