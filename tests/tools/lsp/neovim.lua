-- Opens a kernel, makes a typo without saving, applies the quick fix, and hovers. Writes what it saw as JSON.
local seen = {}

local function ask(method, params)
  params.textDocument = { uri = vim.uri_from_bufnr(0) }
  local _, answer = next(assert(vim.lsp.buf_request_sync(0, method, params, 60000)))
  return answer.result
end

local function wait_for_diagnostics(count)
  assert(vim.wait(60000, function() return #vim.diagnostic.get(0) == count end, 10), "no diagnostics came")
end

local function encoding_of_client()
  local _, client = next((vim.lsp.get_clients or vim.lsp.get_active_clients)())
  return client.offset_encoding
end

local function session()
  if vim.lsp.config then
    dofile("setup.lua") -- The lines from the manual.
    vim.cmd("edit kernel.rs")
  else
    vim.cmd("edit kernel.rs")
    local settings = { teenyc = { consts = { BLOCK = 128 } } }
    vim.lsp.buf_attach_client(0, vim.lsp.start_client({ cmd = { "teenyc", "lsp" }, init_options = settings }))
  end
  vim.cmd([[%s/value \* factor/valeu * factor/]])
  wait_for_diagnostics(1)
  local problem = vim.diagnostic.get(0)[1]
  seen.message = problem.message
  seen.marked = vim.fn.getline(problem.lnum + 1):sub(problem.col + 1, problem.end_col)

  local line = { line = problem.lnum, character = 0 }
  local fixes = ask("textDocument/codeAction", { range = { start = line, ["end"] = line }, context = { diagnostics = {} } })
  vim.lsp.util.apply_workspace_edit(fixes[1].edit, encoding_of_client())
  wait_for_diagnostics(0)

  vim.fn.search("let \\zsvalue")
  seen.hover = ask("textDocument/hover", vim.lsp.util.make_position_params(0, encoding_of_client())).contents.value
  seen.text = table.concat(vim.fn.getline(1, "$"), "\n") .. "\n"
end

local has_worked, failure = pcall(session)
seen.failure = not has_worked and failure or nil
vim.fn.writefile({ vim.fn.json_encode(seen) }, "seen.json")
vim.cmd("qall!")
