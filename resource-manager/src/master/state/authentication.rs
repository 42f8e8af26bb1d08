//! Authentication: maps tokens to callers and agents. Only the fingerprints of callers' tokens are retained.

use crate::web::ApiError;
use firesteel_protocol::{AgentId, AppId, Token};
use std::collections::BTreeMap;

/// The tenant that the administrator's own apps belong to.
pub const ADMINISTRATOR: &str = "admin";

#[derive(Clone)]
pub struct Caller {
    pub tenant: String,
    pub is_administrator: bool,
    /// The app whose driver is calling, if it used the token that it was started with.
    pub app: Option<AppId>,
    /// True for an app's token if its tenant's token has been revoked or replaced since the app was submitted. Such a
    /// token can keep scheduling, but fails [`Self::require_unrestricted`].
    is_restricted: bool,
    /// The fingerprint of the token in the request.
    fingerprint: Option<String>,
}

impl Caller {
    pub fn administrator() -> Self {
        Self {
            tenant: ADMINISTRATOR.into(),
            is_administrator: true,
            app: None,
            is_restricted: false,
            fingerprint: None,
        }
    }

    pub fn can_act_for(&self, tenant: &str) -> bool {
        self.is_administrator || self.tenant == tenant
    }

    pub fn require_unrestricted(&self) -> Result<(), ApiError> {
        if self.is_restricted { Err(ApiError::unauthorized()) } else { Ok(()) }
    }

    pub fn require_administrator(&self, action: &str) -> Result<(), ApiError> {
        if self.is_administrator {
            Ok(())
        } else {
            Err(ApiError::forbidden(format!("only the administrator may {action}")))
        }
    }
}

pub struct Authenticator {
    pub no_auth: bool,
    callers: BTreeMap<String, Caller>,
    /// The fingerprint of the administrator's token.
    pub administrator_fingerprint: String,
    /// The token with which agents register. It grants no other access.
    pub join_token: Token,
    /// The agent of each session token, by fingerprint. A session token is valid only on the agent routes, and only
    /// until that agent disconnects.
    agents: BTreeMap<String, AgentId>,
}

impl Authenticator {
    pub fn new(administrator_token: &Token, join_token: Token, no_auth: bool) -> Self {
        let mut authenticator = Self {
            no_auth,
            callers: BTreeMap::new(),
            administrator_fingerprint: String::new(),
            join_token,
            agents: BTreeMap::new(),
        };
        authenticator.set_administrator_token(administrator_token);
        authenticator
    }

    pub fn set_administrator_token(&mut self, token: &Token) {
        self.callers.remove(&self.administrator_fingerprint);
        self.restrict_app_tokens(ADMINISTRATOR);
        self.administrator_fingerprint = token.compute_fingerprint();
        self.callers.insert(token.compute_fingerprint(), Caller::administrator());
    }

    pub fn identify_caller(&self, token: Option<&Token>) -> Option<Caller> {
        let fingerprint = token.map(Token::compute_fingerprint);
        let known_caller = fingerprint.as_ref().and_then(|fingerprint| self.callers.get(fingerprint));
        let known_caller = known_caller.map(|caller| Caller { fingerprint: fingerprint.clone(), ..caller.clone() });
        known_caller.or_else(|| self.no_auth.then(Caller::administrator))
    }

    /// Like [`Self::identify_caller`], but for a user of the status page. It does not accept an app's token.
    pub fn identify_user(&self, token: Option<&Token>) -> Option<Caller> {
        self.identify_caller(token).filter(|caller| caller.app.is_none()).or_else(|| self.identify_caller(None))
    }

    /// Returns the caller that `token` was issued to. Unlike [`Self::identify_caller`], it ignores `--no-auth`.
    pub fn find_token_owner(&self, token: &Token) -> Option<&Caller> {
        self.callers.get(&token.compute_fingerprint())
    }

    /// Fails if the token of `caller` has been revoked or replaced since its request began.
    pub fn require_valid(&self, caller: &Caller) -> Result<(), ApiError> {
        match &caller.fingerprint {
            Some(fingerprint) if !self.no_auth => {
                self.callers.get(fingerprint).ok_or_else(ApiError::unauthorized)?.require_unrestricted()
            }
            _ => Ok(()),
        }
    }

    pub fn add_tenant_token(&mut self, fingerprint: String, tenant: &str) {
        self.callers.insert(fingerprint, self.create_tenant_caller(tenant));
    }

    pub fn add_driver_token(&mut self, fingerprint: String, tenant: &str, app: AppId, is_restricted: bool) {
        self.callers.insert(fingerprint, Caller { app: Some(app), is_restricted, ..self.create_tenant_caller(tenant) });
    }

    fn create_tenant_caller(&self, tenant: &str) -> Caller {
        Caller { tenant: tenant.into(), is_administrator: self.no_auth, ..Caller::administrator() }
    }

    pub fn add_agent_token(&mut self, token: &Token, agent: AgentId) {
        self.agents.insert(token.compute_fingerprint(), agent);
    }

    pub fn identify_agent(&self, token: Option<&Token>) -> Option<AgentId> {
        self.agents.get(&token?.compute_fingerprint()).cloned()
    }

    pub fn authorize_join(&self, token: Option<&Token>) -> Result<(), ApiError> {
        if token.is_some_and(|token| token.compute_fingerprint() == self.join_token.compute_fingerprint()) {
            return Ok(());
        }
        self.identify_caller(token)
            .ok_or_else(ApiError::unauthorized)?
            .require_administrator("add agents without the join token")
    }

    /// Restricts the tokens of `tenant`'s running apps, so that whoever had the tenant's old token cannot retain access
    /// through them.
    pub fn restrict_app_tokens(&mut self, tenant: &str) {
        let apps = self.callers.values_mut().filter(|caller| caller.tenant == tenant && caller.app.is_some());
        for caller in apps {
            caller.is_restricted = true;
        }
    }

    pub fn revoke_token(&mut self, fingerprint: &str) {
        self.callers.remove(fingerprint);
        self.agents.remove(fingerprint);
    }
}
