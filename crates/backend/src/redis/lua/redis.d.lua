---@meta
-- What Redis gives its scripts, for the type checker.

---@type string[]
ARGV = {}

---@class Redis
---@field call fun(command: string, ...: string|number): any
---@field pcall fun(command: string, ...: string|number): any
---@field sha1hex fun(text: string): string
redis = {}

---@class MessagePack
---@field pack fun(...: string|number|boolean|table): string
cmsgpack = {}
