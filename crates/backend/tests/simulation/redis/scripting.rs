//! Runs the backend's scripts in Lua 5.1, with what Redis gives them.

use std::cell::RefCell;
use std::rc::Rc;

use mlua::{Function, Lua, MultiValue, Result, Table, Value};
use rmp::encode;

use super::reply::{Bytes, Reply};

/// Runs a command for the script.
pub type Call = Rc<dyn Fn(Vec<Bytes>) -> Reply>;

const PRELUDE: &str = "
    function redis.call(...)
      local reply = redis.pcall(...)
      if type(reply) == 'table' and reply.err then error(reply) end
      return reply
    end
    -- All servers share this interpreter, so the one that runs the script says where it would be.
    function redis.sha1hex(text)
      return redis.pcall('SHA1', text == tostring(redis.pcall) and redis.pcall('ADDRESS') or text)
    end
    function guard(script)
      local ok, reply = pcall(script)
      return (ok or type(reply) == 'table') and reply or error(reply)
    end
    setmetatable(_G, { __index = function(_, name) error('no global ' .. name) end })";

struct Script {
    source: Bytes,
    hash: Bytes,
    function: Function,
}

thread_local! {
    /// Setting Lua up takes longer than a run, so all simulated servers share this.
    static LUA: Lua = new_lua().unwrap();
    static SCRIPTS: RefCell<Vec<Script>> = RefCell::default();
}

fn new_lua() -> Result<Lua> {
    let lua = Lua::new();
    let pcall = lua.create_function(|lua, words: MultiValue| {
        let word = |value| {
            lua.coerce_string(value)
                .unwrap()
                .expect("a string or a number")
                .as_bytes()
                .to_vec()
        };
        let call = lua.app_data_ref::<Call>().unwrap().clone();
        to_lua(lua, call(words.into_iter().map(word).collect()))
    })?;
    let pack = lua.create_function(|lua, values: MultiValue| {
        let mut out = Vec::new();
        values.iter().for_each(|value| pack(value, &mut out));
        lua.create_string(out)
    })?;
    lua.globals()
        .set("redis", lua.create_table_from([("pcall", pcall)])?)?;
    lua.globals()
        .set("cmsgpack", lua.create_table_from([("pack", pack)])?)?;
    lua.load(PRELUDE).exec()?;
    Ok(lua)
}

fn items(table: &Table) -> Vec<Value> {
    table.sequence_values().map(Result::unwrap).collect()
}

fn pack(value: &Value, out: &mut Bytes) {
    match value {
        Value::Boolean(flag) => encode::write_bool(out, *flag).unwrap(),
        Value::Integer(number) => drop(encode::write_sint(out, *number)),
        Value::String(text) => {
            encode::write_str_len(out, text.as_bytes().len() as u32).unwrap();
            out.extend_from_slice(&text.as_bytes());
        }
        Value::Table(table) => {
            let items = items(table);
            encode::write_array_len(out, items.len() as u32).unwrap();
            items.iter().for_each(|item| pack(item, out));
        }
        _ => panic!("a script packs {value:?}"),
    }
}

fn to_lua(lua: &Lua, reply: Reply) -> Result<Value> {
    Ok(match reply {
        Reply::Nil => Value::Boolean(false),
        Reply::Ok => Value::Table(lua.create_table_from([("ok", "OK")])?),
        Reply::Error(text) => Value::Table(lua.create_table_from([("err", text)])?),
        Reply::Int(number) => Value::Integer(number),
        Reply::Bulk(bytes) => Value::String(lua.create_string(bytes)?),
        Reply::Array(items) => {
            let items: Result<Vec<_>> = items.into_iter().map(|item| to_lua(lua, item)).collect();
            Value::Table(lua.create_sequence_from(items?)?)
        }
    })
}

/// Compiles a script, and gives its hash.
pub fn load(source: &[u8]) -> Bytes {
    SCRIPTS.with_borrow_mut(|scripts| {
        if let Some(known) = scripts.iter().find(|it| it.source == source) {
            return known.hash.clone();
        }
        let text = str::from_utf8(source).unwrap();
        let hash = Bytes::from(::redis::Script::new(text).get_hash());
        let function = LUA.with(|lua| lua.load(text).set_name("script").into_function().unwrap());
        scripts.push(Script {
            source: source.into(),
            hash: hash.clone(),
            function,
        });
        hash
    })
}

/// An error in the script itself is a panic; one from a command is the reply.
pub fn run(hash: &[u8], arguments: &[Bytes], call: Call) -> Reply {
    let script = SCRIPTS.with_borrow(|scripts| {
        scripts
            .iter()
            .find(|it| it.hash == hash)
            .unwrap()
            .function
            .clone()
    });
    let run = |lua: &Lua| {
        let arguments = arguments
            .iter()
            .map(|bytes| lua.create_string(bytes).unwrap());
        lua.globals()
            .raw_set("ARGV", lua.create_sequence_from(arguments)?)?;
        lua.set_app_data(call);
        let reply = lua.globals().get::<Function>("guard")?.call(script)?;
        lua.remove_app_data::<Call>();
        to_reply(reply)
    };
    LUA.with(run).unwrap()
}

fn to_reply(value: Value) -> Result<Reply> {
    Ok(match value {
        Value::Integer(number) => Reply::Int(number),
        Value::String(text) => Reply::Bulk(text.as_bytes().to_vec()),
        Value::Table(table) if table.contains_key("err")? => Reply::Error(table.get("err")?),
        Value::Table(table) => {
            let items = table.sequence_values().map(|item| to_reply(item?));
            Reply::Array(items.collect::<Result<_>>()?)
        }
        other => panic!("a script returns {other:?}"),
    })
}
