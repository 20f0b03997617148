# shellcheck shell=sh disable=SC2154
# Sourced by nginx's configure script, to add the module's rules to its Makefile.

nchan_objs=$(cd "$NGX_OBJS" && pwd)
nchan_module=$NGX_OBJS/ngx_nchan_module.so

case $NGX_MODULES_PATH in
    /*) nchan_installed=$NGX_MODULES_PATH/ngx_nchan_module.so ;;
    *) nchan_installed=$NGX_PREFIX/$NGX_MODULES_PATH/ngx_nchan_module.so ;;
esac

cat <<END >>"$NGX_MAKEFILE"

CARGO_TARGET_DIR ?= $nchan_objs/nchan
NCHAN_PROFILE ?= release

# Listed here, so that "sudo make install" has no need of cargo.
NCHAN_SOURCES := \$(shell find \$(addprefix $ngx_addon_dir/,Cargo.* build* crates pgo src) -type f)

modules:	$nchan_module

$nchan_module:	\$(CORE_DEPS) \$(NCHAN_SOURCES)
	+NGINX_SOURCE_DIR='$PWD' NGINX_BUILD_DIR='$nchan_objs' \\
		'$ngx_addon_dir/pgo/cargo' '\$(NCHAN_PROFILE)' --locked --no-default-features --package nchan \\
		--manifest-path '$ngx_addon_dir/Cargo.toml' --target-dir '\$(CARGO_TARGET_DIR)'
	install -m 644 '\$(CARGO_TARGET_DIR)/\$(NCHAN_PROFILE)/libngx_nchan_module.so' \$@

install:	install-nchan

install-nchan:	$nchan_module
	install -D -m 644 $nchan_module '\$(DESTDIR)$nchan_installed'

END
