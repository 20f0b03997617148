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

--- What `Digests.moment` gives. It is declared here since several scripts have that.
---@class Moment
---@field milliseconds number
---@field text string the milliseconds
---@field period string
---@field periods string[] those that count, each with a colon. An earlier master's clock may have been ahead.
