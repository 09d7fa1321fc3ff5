-- The shop's own tables. `keylane source postgres --create-table` adds keylane_outbox.

CREATE TABLE customers (name text PRIMARY KEY);

CREATE TABLE orders (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    customer text NOT NULL REFERENCES customers,
    item text NOT NULL,
    quantity integer NOT NULL,
    paid boolean NOT NULL DEFAULT false
);

INSERT INTO customers SELECT 'customer-' || n FROM generate_series(1, 12) AS n;
