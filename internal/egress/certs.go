package egress

import (
	"bytes"
	"encoding/pem"
	"fmt"
	"os"
	"path/filepath"
)

// CABundle returns the host's CA certificates as PEM, or nil if it has none: those
// in SSL_CERT_FILE and SSL_CERT_DIR and, unless both are set, the distribution's.
func CABundle() ([]byte, error) {
	b := bundle{seen: map[string]bool{}}
	file, dirs := os.Getenv("SSL_CERT_FILE"), os.Getenv("SSL_CERT_DIR")
	if file != "" {
		if err := b.add(file); err != nil {
			return nil, fmt.Errorf("SSL_CERT_FILE: %w", err)
		}
	}
	for _, dir := range filepath.SplitList(dirs) {
		// As in OpenSSL, what cannot be read there is passed over.
		entries, _ := os.ReadDir(dir)
		for _, entry := range entries {
			_ = b.add(filepath.Join(dir, entry.Name()))
		}
	}
	if file == "" || dirs == "" {
		b.addSystem()
	}
	return b.pem, nil
}

type bundle struct {
	pem  []byte
	seen map[string]bool
}

func (b *bundle) addSystem() {
	for _, file := range []string{
		"/etc/ssl/certs/ca-certificates.crt",                // Debian, Arch, Alpine
		"/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", // Red Hat
		"/etc/ssl/ca-bundle.pem",                            // SUSE
		"/etc/ssl/cert.pem",
	} {
		if b.add(file) == nil {
			return
		}
	}
}

// add takes only the certificates, as a private key may lie beside them.
func (b *bundle) add(file string) error {
	rest, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	rest = bytes.ReplaceAll(rest, []byte("\uFEFF"), nil)
	for block, rest := pem.Decode(rest); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" && !b.seen[string(block.Bytes)] {
			b.seen[string(block.Bytes)] = true
			b.pem = append(b.pem, pem.EncodeToMemory(block)...)
		}
	}
	return nil
}
