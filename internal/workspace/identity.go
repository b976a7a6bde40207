package workspace

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"strings"
)

// Identity names a workspace by Runbox's key for it. The caller's own name for it is never kept.
type Identity [sha256.Size]byte

// String is the key in hex, which is also the name of the workspace's directory.
func (id Identity) String() string { return hex.EncodeToString(id[:]) }

// TokenIdentity is the identity for an opaque token.
func TokenIdentity(token string) (Identity, error) {
	if token == "" || len(token) > 256 || strings.ContainsFunc(token, func(r rune) bool { return r < '!' || r > '~' }) {
		return Identity{}, fmt.Errorf("%w: an identity is 1 to 256 printable ASCII characters, with no space", ErrBadIdentity)
	}
	return hashIdentity("token\x00" + token), nil
}

// ScopedIdentity is the identity for a principal in a namespace.
func ScopedIdentity(namespace, principal string) (Identity, error) {
	if !validScope(namespace) || !validScope(principal) {
		return Identity{}, fmt.Errorf(`%w: a namespace and a principal are each 1 to 128 of A-Z a-z 0-9 . _ - and not "." or ".."`, ErrBadIdentity)
	}
	return hashIdentity("scoped\x00" + namespace + "\x00" + principal), nil
}

func validScope(name string) bool {
	const allowed = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789._-"
	return name != "" && len(name) <= 128 && name != "." && name != ".." && strings.Trim(name, allowed) == ""
}

func hashIdentity(parts string) Identity {
	return sha256.Sum256([]byte("runbox.identity.v1\x00" + parts))
}

// parseKey reverses String.
func parseKey(key string) (id Identity, ok bool) {
	raw, err := hex.DecodeString(key)
	copy(id[:], raw)
	return id, err == nil && id.String() == key
}
