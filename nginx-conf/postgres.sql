-- Streams a table's changes to the demo page's channel. postgres.conf is nginx's side.

CREATE TABLE orders (
    id     integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    item   text NOT NULL,
    status text NOT NULL DEFAULT 'new'
);

CREATE FUNCTION announce_change() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    changed record := coalesce(NEW, OLD);
    message text := json_build_object('change', lower(TG_OP), 'row', changed);
BEGIN
    -- A payload of 8000 bytes would fail the transaction, so a large row is only named.
    IF octet_length(message) >= 8000 THEN
        message := json_build_object('change', lower(TG_OP), 'id', changed.id);
    END IF;
    PERFORM pg_notify(TG_ARGV[0], message);
    RETURN NULL;
END
$$;

CREATE TRIGGER announce AFTER INSERT OR UPDATE OR DELETE ON orders
    FOR EACH ROW EXECUTE FUNCTION announce_change('nchan:demo');
