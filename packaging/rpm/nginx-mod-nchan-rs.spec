# scripts/package defines nchan_version, nginx_version and nginx_source.

%global debug_package %{nil}
%global module %{_libdir}/nginx/modules/ngx_nchan_module.so
%global loader %{_datadir}/nginx/modules/mod-nchan-rs.conf

Name:           nginx-mod-nchan-rs
Version:        %{nchan_version}
Release:        1.nginx%{nginx_version}%{?dist}
Summary:        Pub/sub server module for nginx, compatible with nchan
License:        MIT
Source0:        nchan-rs.tar

Requires:       nginx(abi) = %{nginx_version}
Provides:       nginx-mod-nchan = 1.3.8
Conflicts:      nginx-mod-nchan

%description
Applications publish over HTTP or WebSocket, and clients subscribe over
WebSocket, EventSource or long-polling. Messages are kept in shared memory,
and can be shared between servers through Redis or PostgreSQL.

This is an independent implementation, in Rust, of the directives and wire
protocols of nchan.

%prep
%setup -q -c

%build
packaging/make-module '%{nginx_source}' nginx-build ngx_nchan_module.so

%install
install -D -m 755 ngx_nchan_module.so '%{buildroot}%{module}'
strip --strip-debug '%{buildroot}%{module}'
echo 'load_module "%{module}";' | install -D -m 644 /dev/stdin '%{buildroot}%{loader}'

%posttrans
# A reload would keep the old module in memory. Only a new master process loads the new file.
if systemctl --quiet is-active nginx.service 2>/dev/null; then
    if nginx -t -q; then
        systemctl try-restart nginx.service || :
    else
        echo "nginx still runs the old module. Correct its configuration, then restart it." >&2
    fi
fi

%files
%license LICENSE
%doc README.md CHANGELOG.md docs
%{module}
%{loader}
