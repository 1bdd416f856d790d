# Shows Doxygen only what a user sees of a header. Lines are emptied, not deleted, so that warnings have their numbers.

/^ (private|protected):/,/^};/ { /^};/! s/.*//; }
/^namespace detail \{/,/^\}  \/\/ namespace detail/ s/.*//
/^namespace weft::detail::calls \{/,/^\}  \/\/ namespace weft::detail::calls/ s/.*//
# Specialisations of others' templates.
/^template <>$/,/^struct boost::/ s/.*//
/^\}  \/\/ namespace weft$/,$ { /^\}  \/\/ namespace weft$/! s/.*//; }

/NOLINTNEXTLINE|^ +template <class = void>|^ +requires|^ +using enum/ s/.*//
# The argument of basic_connection is not part of the API.
s/basic_connection<detail::[a-z_]+>/basic_connection<Core>/
s/detail::(token|const_buffers|mutable_buffers|address_range) /class /g
s/^namespace weft::rpc \{/\/** Calls and streams. *\/ &/
s/^namespace weft \{/\/** Everything public. *\/ &/
