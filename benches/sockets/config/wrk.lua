-- With DISTINCT in the environment, each request ends its path with a number of its own.
-- Without a `request` function, wrk sends one prepared request and runs no Lua while it does.
if os.getenv("DISTINCT") then
  local before, after
  local id = 0

  function init()
    before, after = wrk.format(nil, wrk.path .. "@"):match("^(.-)@(.*)$")
  end

  function request()
    id = id + 1
    return before .. id .. after
  end
end

-- The last line of output: requests, bytes and failures.
function done(summary)
  local e = summary.errors
  local failures = e.connect + e.read + e.write + e.status + e.timeout
  io.write(string.format("%d %d %d\n", summary.requests, summary.bytes, failures))
end
